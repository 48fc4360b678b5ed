"""Low-rank adaptation (Hu et al. 2022).

W_t = W_0 + (alpha / r) B_t A_t,   where W_0 is frozen, A_t starts at random and B_t at 0
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.isolation.base import ParameterIsolation, trained_names
from fedcl.methods import Client, Frozen, Layout, Training
from fedcl.models.adapters import adapter

_A = "lora_a"
_B = "lora_b"


class LoRA(ParameterIsolation):
    """Each task trains a low-rank adapter on a frozen base. The base is `model.weights`, or else
    what the first task learns."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    stores: ClassVar[str] = "each task's adapter and head"

    rank: PositiveInt = 16
    """The rank of an adapter (r in the paper), up to the smaller side of its layer's weight. A
    higher rank learns more, and costs more bytes."""
    alpha: PositiveFloat = 32.0
    """An adapter is scaled by alpha / `rank`. Raise it to let adapters move the model further."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if not layout.hidden_weights:
            raise InputError(
                f"'{self.kind}' adapts the layers below the head, and this model has none. Use a "
                "model with hidden layers.",
                "model",
            )
        if layout.model.custom and _first_adapted(layout):
            initial = layout.initial()
            megabytes = sum(initial[name].nbytes for name in _base(layout)) / 1e6
            notes.append(
                f"'{self.kind}' trains the base in the first task, and sends its {megabytes:,.1f} "
                "MB in each message. If your model loads a pretrained base itself, name that "
                "base in model.freeze. Then only the adapters and the head are trained and sent."
            )
        return notes

    def added_tensors(self, layout: Layout) -> Tensors:
        return super().added_tensors(layout) | self._adapter(layout, 0)

    def settled_tensors(self, layout: Layout) -> Mapping[str, int]:
        return dict.fromkeys(_base(layout), _first_adapted(layout))

    def set_up_task(self, client: Client) -> Tensors:
        return self._adapter(client.layout, client.position)

    def frozen(self, client: Client) -> Frozen:
        layout = client.layout
        if client.position >= _first_adapted(layout):
            return dict.fromkeys(_base(layout), True)
        # The first task keeps a copy of the base as it ends. The next download then brings the
        # merged one, so that all clients' adapters are on the very same base.
        return {} if client.state else dict.fromkeys(_names(layout), True)

    def effective(self, weights: Tensors, inputs: Tensors) -> Tensors:
        adapted = Tensors()
        scale = self.alpha / self.rank
        for kernel, b in unnest(_B, weights).items():
            adapted |= adapter(kernel, weights[f"{_A}/{kernel}"], scale * b)
        return adapted

    def task_snapshot(self, client: Client) -> Tensors:
        layout = client.layout
        settled = layout.settled(client.position)
        names = [*(name for name in trained_names(layout) if name not in settled), *_names(layout)]
        return {name: client.weights[name] for name in names}

    def restore(self, client: Client, position: int, kept: Tensors) -> Tensors:
        kept = kept or self._adapter(client.layout, position)  # a missed task runs the bare base
        return kept | self.effective(client.weights | kept, {})

    def _adapter(self, layout: Layout, position: int) -> Tensors:
        draw = generator(layout.seed, "adapter", position)
        a = {}
        b = {}
        for kernel in layout.hidden_weights:
            base = layout.initial()[kernel].flatten(1)
            rank = min(self.rank, *base.shape)
            inputs = base.shape[1]
            a[kernel] = torch.from_numpy(draw.normal(0, inputs**-0.5, (rank, inputs))).to(base)
            b[kernel] = base.new_zeros(len(base), rank)
        return nest(_A, a) | nest(_B, b)


def _names(layout: Layout) -> list[str]:
    return [name for name in layout.added if name.startswith((f"{_A}/", f"{_B}/"))]


def _base(layout: Layout) -> list[str]:
    """Statistics are not part of it: an adapter changes them, so each task has its own."""
    head = str(layout.head)
    return trained_names(layout, (*layout.buffers, head, f"{head.removesuffix('weight')}bias"))


def _first_adapted(layout: Layout) -> int:
    return int(layout.model.weights is None and bool(layout.kernels))
