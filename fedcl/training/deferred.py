"""Plain SGD on a dense layer, without a copy of the layer for each client.

After some steps a client's weight is W0 - lr D^T X, where X holds the inputs of its rows so far
and D their deltas. While there are few rows, multiplying by those two factors is cheaper than
keeping the weight, and the product with W0 is one large one for the whole cohort. The weights
themselves are written once, at the end of the round.
"""

from typing import Protocol

import torch
from torch import Tensor


class Factored(Protocol):
    """A cohort's dense weight, whose steps are kept as inputs and deltas until they are needed."""

    def apply(self, x: Tensor, bias: Tensor) -> Tensor:
        """x W^T + bias, for the first `len(x)` clients."""

    def step(self, x: Tensor, delta: Tensor, lr: float) -> None:
        """Record one step of SGD from the layer's inputs and the gradient of its outputs."""

    def weights(self) -> Tensor:
        """Each client's weight after the steps so far."""


def pays(weight: Tensor, rows: int) -> bool:
    """Whether `rows` rows of both factors are smaller than the weight."""
    return rows * sum(weight.shape) <= weight.numel()


class DeferredWeight(Factored):
    """A `Factored` weight that all clients start from, with room for `rows` rows of steps."""

    def __init__(self, start: Tensor, clients: int, rows: int) -> None:
        self.start = start
        self.rows = 0
        self.inputs = start.new_zeros(clients, rows, start.shape[1])
        self.steps = start.new_zeros(clients, rows, start.shape[0])
        """-lr times the deltas."""

    def apply(self, x: Tensor, bias: Tensor) -> Tensor:
        """x W^T + bias, for the first `len(x)` clients."""
        out = torch.matmul(x, self.start.T).add_(bias)
        if not self.rows:
            return out
        so_far = slice(len(x)), slice(self.rows)
        return out.baddbmm_(torch.bmm(x, self.inputs[so_far].mT), self.steps[so_far])

    def step(self, x: Tensor, delta: Tensor, lr: float) -> None:
        new = slice(len(x)), slice(self.rows, self.rows + x.shape[1])
        self.inputs[new] = x
        torch.mul(delta, -lr, out=self.steps[new])
        self.rows += x.shape[1]

    def weights(self) -> Tensor:
        return torch.baddbmm(self.start, self.steps.mT, self.inputs)
