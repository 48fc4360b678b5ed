"""One client's round on a real module with real parameters, as in a plain PyTorch loop."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.methods import Layout
from fedcl.models.attributes import Attributes
from fedcl.models.binding import qualified
from fedcl.models.failures import blaming_the_model
from fedcl.models.tracing import differ
from fedcl.training import dropout
from fedcl.training.forward_context import ForwardContext, current
from fedcl.training.single import run


class LiveModule:
    """A newly built module whose parameters share the memory of a client's `changing` tensors.

    `weights` are all of the client's tensors, and `attributes` what its model has kept outside
    its `state_dict`. With `keyed`, dropout layers draw as they do in a cohort.
    """

    def __init__(
        self, layout: Layout, weights: Tensors, changing: Tensors, attributes: Tensors, keyed: bool
    ) -> None:
        self.layout = layout
        self._start = weights
        self._changing = {name: changing[name] for name in layout.held if name in changing}
        self._parameters = [name for name in self._changing if name not in layout.buffers]
        self._statistics = [name for name in self._changing if name in layout.buffers]
        copies = {
            name: weights[name].clone() for name in layout.held if name not in self._parameters
        }
        self.binding = layout.copy(copies | {name: changing[name] for name in self._parameters})
        self.binding.module.train(True)  # noqa: FBT003 (an override may rename `mode`)
        if keyed:
            dropout.address_draws(self.binding.module)
        self._attributes = Attributes(self.binding.module)
        self._attributes.set_numbers(attributes)
        self._written: Tensors = {}
        self._context = ForwardContext({})

    def parameters(self) -> Tensors:
        """The module's own parameters that are being trained."""
        return {name: self.binding[name] for name in self._parameters}

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        """A pass in training. A method's own passes may have moved the statistics meanwhile."""
        statistics = {name: self._changing[name].clone() for name in self._statistics}
        for name in statistics.keys() & self.binding.names:
            self.binding[name].data = statistics[name]
        self.binding.set_extra_state(statistics)
        self._written = {name: value.clone() for name, value in statistics.items()}
        self._context = ctx
        outputs = run(self.layout, self.binding.module, ctx, x.clone())
        self._keep_statistics()
        return outputs

    def gradients(self, loss: Tensor, leaves: Tensors, x: Tensor) -> list[Tensor | None]:
        """The gradient of each of `leaves`, through `backward` and so through the user's hooks."""
        tensors = leaves | self.parameters()
        outer = current.ctx
        current.ctx = self._context  # for recomputed layers
        try:
            with blaming_the_model(x):
                if loss.requires_grad:
                    loss.backward()
        finally:
            current.ctx = outer
        found = [
            None
            if tensors[name].grad is None
            else tensors[name].grad.to_dense().reshape(leaf.shape)  # type: ignore[union-attr]
            for name, leaf in leaves.items()
        ]
        for tensor in (*tensors.values(), *self.binding.module.parameters()):
            tensor.grad = None
        if self._written:
            self._keep_statistics()
        for name, parameter in self.parameters().items():
            if not parameter.is_set_to(self._changing[name]):  # after `weight.data = ...`
                self._store(name, parameter)
                parameter.data = self._changing[name]
        return found

    def finish(self) -> Tensors:
        """The attributes to keep for this client's next round."""
        for path, layer in self.binding.module.named_modules():
            for name in _stored_names(layer):
                if qualified(path, name) not in self.binding.canonical:
                    raise InputError(
                        f"the model makes its tensor '{qualified(path, name)}' while it runs. Give "
                        "it a first value in __init__, so that it can be sent and saved.",
                        "model",
                    )
        for name in self.layout.fixed.intersection(self.binding.persistent, self.binding.names):
            if differ(self.binding[name], self._start[name]):
                raise InputError(
                    f"the model changes its tensor '{name}' in some steps only, so it was taken "
                    "for a constant. Make it a buffer with finite values.",
                    "model",
                )
        return self._attributes.numbers()

    def _keep_statistics(self) -> None:
        now = self.binding.tensors() | self.binding.extra_state()
        for name in self._statistics:
            if differ(now[name].to(self._written[name]), self._written[name]):
                self._store(name, now[name])
                self._written[name] = self._changing[name].clone()

    @torch.no_grad()
    def _store(self, name: str, value: Tensor) -> None:
        kept = self._changing[name]
        if value.shape != kept.shape or value.is_floating_point() > kept.is_floating_point():
            raise InputError(
                f"the model's tensor '{name}' starts as {kept.dtype} {tuple(kept.shape)} and "
                f"becomes {value.dtype} {tuple(value.shape)}. Give it its final shape and type in "
                "__init__, so that clients' values can be averaged.",
                "model",
            )
        kept.copy_(value)


def _stored_names(layer: nn.Module) -> Iterable[str]:
    held = {**layer._parameters, **layer._buffers}
    skipped = layer._non_persistent_buffers_set
    return (name for name, tensor in held.items() if tensor is not None and name not in skipped)
