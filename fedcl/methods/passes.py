"""The model as a function, for the forward passes that a method makes by itself."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.methods.draws import Draws
from fedcl.methods.layout import Layout

Edit = Callable[[str, Tensor, Tensor], Tensor]
"""From the name of a layer's weight, its input and its output, to the output to go on with."""


class FunctionalNet(Protocol):
    """A network as a function of one client's weights. The trainer provides it."""

    layout: Layout
    guarded: bool
    """Whether the model is a user's that cannot run under the transforms of `torch.func`."""

    def prepared(self) -> Self:
        """Build whatever this thread needs to run the network under such a transform."""

    def outputs(
        self,
        weights: Tensors,
        x: Tensor,
        *,
        training: bool,
        key: Tensor | None,
        variant: Tensor | int,
        edit: Edit | None,
        arguments: Mapping[str, Any],
    ) -> Tensor:
        """One forward pass. Dropout draws from `key`, and a masked layer uses its `variant`."""

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's task loss."""


@dataclass(frozen=True)
class Passes:
    """The model as a function: `net(weights, x)` gives its outputs, with none of them closed.

    In training mode dropout is on, and BatchNorm updates the statistics in `weights` in place.
    Outside a step, hand it copies of those.
    """

    _single: FunctionalNet
    random: Draws
    training: bool = False
    _variant: Tensor | int = 0
    _arguments: Mapping[str, Any] = field(default_factory=dict)
    kept: Tensors = field(default_factory=dict)
    """A `forward` hook may leave values for each row here. The step's hooks get `step.kept`."""

    @classmethod
    def of(cls, single: FunctionalNet, key: int = 0, variant: int = 0) -> "Passes":
        """The network in evaluation mode, with random numbers that follow from `key`."""
        layout = single.layout
        start = torch.full((), key % 2**30, dtype=torch.int32, device=layout.device)
        return cls(single.prepared(), Draws(start, layout.dtype), _variant=variant)

    @property
    def layout(self) -> Layout:
        """The names, roles and first values of the model's tensors."""
        return self._single.layout

    @property
    def guarded(self) -> bool:
        """Whether gradients must come from autograd, because `torch.func` cannot run the model."""
        return self._single.guarded

    def train(self) -> "Passes":
        """The same model in training mode."""
        return replace(self, training=True)

    def eval(self) -> "Passes":
        """The same model in evaluation mode."""
        return replace(self, training=False)

    def given(self, **arguments: Any) -> "Passes":
        """The same model, whose `forward` is also called with these `arguments`."""
        return replace(self, _arguments=arguments)

    def __call__(self, weights: Tensors, x: Tensor, edit: Edit | None = None) -> Tensor:
        """The outputs, of the shape (rows, outputs). What `weights` lacks has its first value.

        `edit(kernel, input, output)` gives the output to go on with, for each linear and
        convolution layer. `kernel` is the name of the layer's weight.
        """
        key = self.random.key() if self.training and self.layout.drops else None
        outputs = self._single.outputs(
            weights,
            x,
            training=self.training,
            key=key,
            variant=self._variant,
            edit=edit,
            arguments=self._arguments,
        )
        return outputs.to(self.layout.dtype)  # The products may be in bfloat16.

    def features(self, weights: Tensors, x: Tensor) -> tuple[Tensor, Tensor]:
        """A classifier's outputs, and what its head makes them from."""
        if self.layout.head is None:
            raise InputError(
                "this method needs the features before the model's last layer, and that is no "
                "plain linear or convolution layer",
                "model",
            )
        seen = []

        def keep(kernel: str, given: Tensor, output: Tensor) -> Tensor:
            if kernel == self.layout.head:
                seen.append(given.flatten(1).to(self.layout.dtype))
            return output

        return self(weights, x, keep), seen[-1]

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's task loss."""
        return self._single.losses(outputs, x, y)


Forward = Callable[[Passes, Tensors, Tensor], Tensor]
"""A method's own way from the model, its weights and some inputs to the outputs."""
