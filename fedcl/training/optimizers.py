"""SGD, Adam and AdamW over stacked clients, with the arithmetic of `torch.optim`."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedcl.core.tensors import Tensors
from fedcl.methods import Penalty, Training
from fedcl.methods.growth import corner
from fedcl.training.forward_context import Tap
from fedcl.training.lookahead import LookaheadWeight
from fedcl.training.products import product
from fedcl.training.scratch import scratch
from fedcl.training.stacking import unstack


@dataclass(frozen=True)
class OptimizerState:
    """What one client's optimiser remembers."""

    steps: int = 0
    slots: list[Tensors] = field(default_factory=list)
    missed: dict[str, int] = field(default_factory=dict)
    """By tensor, the steps in which it had no gradient, and so was left alone."""


class Outer(NamedTuple):
    """A dense weight's gradient, deltas^T inputs, before that product is formed."""

    deltas: Tensor
    inputs: Tensor


Gradients = Mapping[str, Tensor | Outer]


def with_tapped(
    gradients: Tensors, taps: Sequence[Tap], deltas: Sequence[Tensor | None]
) -> Gradients:
    """The gradients, with those of the tapped layers added. A layer may have run more than once.

    The product of a dense weight's inputs and deltas is formed only if it is one of several parts.
    It is added to a whole gradient in place.
    """
    total: dict[str, Tensor | Outer] = {**gradients}
    for tap, delta in zip(taps, deltas, strict=True):
        if delta is None:
            continue
        if tap.weight in total:
            total[tap.weight] = _formed(total[tap.weight]).baddbmm_(delta.mT, tap.inputs)
        else:
            total[tap.weight] = Outer(delta, tap.inputs)
        if tap.bias is not None:
            of_bias = delta.sum(1)
            total[tap.bias] = (
                of_bias.add_(_formed(total[tap.bias])) if tap.bias in total else of_bias
            )
    return total


class Optimizer(ABC):
    """Steps a cohort's weights in place. They may be those of its first clients only."""

    slot_count: ClassVar[int]

    def __init__(
        self, training: Training, lr: float, weights: Tensors, moments: Sequence[OptimizerState]
    ) -> None:
        self.training = training
        self.lr = lr
        self.factors: Tensor | None = None
        """By client, what a schedule multiplies `lr` by in the coming step."""
        self.before = [state.steps for state in moments]
        self._missed_before = moments[0].missed
        self.missed = Counter(moments[0].missed)
        """Only a client that trains alone can use a tensor in some steps and not in others."""
        self.counts: dict[tuple[str, int], Tensor] = {}
        """Steps so far on the device, by tensor and by the first of the clients that share them."""
        self.slots = [
            {name: _resume(name, stacked, slot, moments) for name, stacked in weights.items()}
            for slot in range(self.slot_count)
        ]
        self.active = self.slots
        """The slots of the clients that still have steps to take."""

    def narrow(self, width: int) -> None:
        """From now on, step only so many of the first clients."""
        self.active = [
            {name: tensor[:width] for name, tensor in slot.items()} for slot in self.slots
        ]

    @abstractmethod
    def step(self, weights: Tensors, gradients: Gradients) -> None:
        """Changes tensors only, so that a step can be recorded and replayed."""

    def descend(self, theta: Tensor, direction: Tensor) -> None:
        """Move each client's `theta` against `direction`, by its own learning rate."""
        if self.factors is None:
            theta.add_(direction, alpha=-self.lr)
        else:
            theta.addcmul_(direction, _by_client(self.factors, theta), value=-self.lr)

    def moments(self, steps: Sequence[int]) -> list[OptimizerState]:
        """Each client's optimiser state, after it has taken its number of `steps`."""
        kept = self.slots if self.training.optimizer_state != "round" else []
        slots = [
            unstack({name: tensor.contiguous() for name, tensor in slot.items()}, len(steps))
            for slot in kept
        ]
        return [
            OptimizerState(
                self.before[client] + taken, [slot[client] for slot in slots], dict(self.missed)
            )
            for client, taken in enumerate(steps)
        ]


def clipped(gradients: Tensors, most: float, frozen: Tensors) -> Tensors:
    """Each client's gradient, scaled down to the norm `most` as by `clip_grad_norm_`.

    Entries that the masks in `frozen` mark do not count, because they will not move.
    """
    moving = [
        gradient.masked_fill(frozen[name], 0) if name in frozen else gradient
        for name, gradient in gradients.items()
    ]
    norms = torch.stack(
        [vector_norm(gradient.reshape(len(gradient), -1), dim=1) for gradient in moving]
    )
    scale = (most / (vector_norm(norms, dim=0) + 1e-6)).clamp_max(1)
    return {name: gradient * _by_client(scale, gradient) for name, gradient in gradients.items()}


def _by_client(values: Tensor, like: Tensor) -> Tensor:
    """One value for each client, shaped to multiply the stacked tensor `like`."""
    return values.view(-1, *[1] * (like.ndim - 1))


def _resume(name: str, like: Tensor, slot: int, moments: Sequence[OptimizerState]) -> Tensor:
    stacked = torch.zeros_like(like)
    for row, state in zip(stacked, moments, strict=True):
        kept = state.slots[slot].get(name) if state.slots else None
        if kept is not None:  # a tensor that has grown keeps the moments of its old entries
            both = corner(kept.shape, row.shape)
            row[both] = kept[both]
    return stacked


class PlainSGD(Optimizer):
    """SGD with neither momentum nor decay, whose step can be written straight into the weights."""

    slot_count = 0

    def step(self, weights: Tensors, gradients: Gradients) -> None:
        for name, gradient in gradients.items():
            self.descend(weights[name], _formed(gradient))

    def step_dense(
        self, weights: Tensors, tap: Tap, delta: Tensor, ahead: LookaheadWeight | None
    ) -> None:
        """A dense layer's step inside its weight-gradient product: no gradient tensor exists."""
        if self.factors is not None:
            delta = delta * _by_client(self.factors, delta)
        if ahead is None:
            weights[tap.weight].baddbmm_(delta.mT, tap.inputs, alpha=-self.lr)
        else:
            ahead.step(tap.inputs, delta, self.lr)
        if tap.bias in weights:
            weights[tap.bias].add_(delta.sum(1), alpha=-self.lr)

    def step_penalty(self, name: str, theta: Tensor, penalty: Penalty) -> None:
        """Take the penalty's share of a step on one tensor, in place."""
        if name in penalty.weight:
            factor = 1 if self.factors is None else _by_client(self.factors, theta)
            theta.lerp_(penalty.anchor[name], penalty.weight[name] * (2 * self.lr * factor))
        if name in penalty.slope:
            self.descend(theta, penalty.slope[name])


class SGD(Optimizer):
    """SGD with momentum or weight decay."""

    slot_count = 1

    def step(self, weights: Tensors, gradients: Gradients) -> None:
        momentum = self.training.momentum
        decay = self.training.weight_decay
        for name, gradient in gradients.items():
            theta = weights[name]
            velocity = self.active[0][name]
            if isinstance(gradient, Outer):  # No gradient tensor exists.
                velocity.baddbmm_(gradient.deltas.mT, gradient.inputs, beta=momentum)
            else:
                torch.add(gradient, velocity, alpha=momentum, out=velocity)
            if decay:
                velocity.add_(theta, alpha=decay)
            if self.factors is not None:
                self.descend(theta, velocity)
        if gradients and self.factors is None:
            velocities = [self.active[0][name] for name in gradients]
            torch._foreach_add_([weights[name] for name in gradients], velocities, alpha=-self.lr)


class Adam(Optimizer):
    """Adam or AdamW through torch's fused kernel, with each client's own count of steps."""

    slot_count = 2

    def step(self, weights: Tensors, gradients: Gradients) -> None:
        if not gradients:
            return
        formed = {
            name: _like(weights[name], _formed(gradient)) for name, gradient in gradients.items()
        }
        width = len(next(iter(formed.values())))
        if self.factors is not None:  # The kernel takes one rate.
            for client, lr in enumerate(self.factors * self.lr):
                self._step(
                    weights, formed, [slice(client, client + 1)], lr.float() if lr.is_cuda else lr
                )
            return
        # Bias correction depends on a client's own count of steps.
        before = self.before
        changes = [client for client in range(1, width) if before[client] != before[client - 1]]
        cuts = [0, *changes, width]
        self._step(weights, formed, [slice(*cut) for cut in pairwise(cuts)], self.lr)

    def _step(
        self, weights: Tensors, gradients: Tensors, cuts: list[slice], lr: float | Tensor
    ) -> None:
        """One call of the kernel, for runs of clients that each share a count of steps."""
        sample = next(iter(gradients.values()))
        parts = [(name, cut) for name in gradients for cut in cuts]
        for name, cut in parts:
            if (name, cut.start) not in self.counts:
                taken = self.before[cut.start] - self._missed_before.get(name, 0)
                self.counts[name, cut.start] = sample.new_full((), taken, dtype=torch.float32)
        whole = cuts == [slice(0, len(sample))]
        theta, gradient, first, second = (
            [tensors[name] if whole else tensors[name][cut] for name, cut in parts]
            for tensors in (weights, gradients, *self.active)
        )
        counts = [self.counts[name, cut.start] for name, cut in parts]
        torch._foreach_add_(counts, 1)
        kernel = torch._fused_adamw_ if self.training.optimizer == "adamw" else torch._fused_adam_
        kernel(
            theta,
            gradient,
            first,
            second,
            [],
            counts,
            lr=lr,
            beta1=0.9,
            beta2=0.999,
            weight_decay=self.training.weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


def _formed(gradient: Tensor | Outer) -> Tensor:
    return product(gradient.deltas.mT, gradient.inputs) if isinstance(gradient, Outer) else gradient


def _like(theta: Tensor, gradient: Tensor) -> Tensor:
    """A fused kernel takes all its tensors to lie in memory alike."""
    alike = gradient.stride() == theta.stride()
    return gradient if alike else scratch(theta).copy_(gradient)


def optimizer_for(training: Training) -> type[Optimizer]:
    """The optimiser that the `training` settings ask for."""
    if training.optimizer != "sgd":
        return Adam
    return SGD if training.momentum or training.weight_decay else PlainSGD
