"""Plain SGD on the layer that reads the data, a block of steps at a time.

The inputs X of a block's steps are known before it begins. With D the deltas of its steps so far,
a step's output is x W^T - lr (x X^T) D. So the weight is read once per block, in a product tall
enough to run at full speed, and the steps themselves touch only small matrices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedcl.training.products import product

ROWS = 64
"""A block's rows per client. The products x X^T add ROWS / (2 x outputs) to the arithmetic."""


def pays(weight: Tensor, batch_rows: int) -> bool:
    """Whether a block holds several steps, and is still small beside the weight."""
    return 2 * batch_rows <= ROWS <= min(weight.shape) // 2


class LookaheadWeight:
    """A cohort's first dense weight, whose steps are kept as inputs and deltas until a block ends.

    Each product covers the whole cohort, so that other threads can run Python meanwhile.
    """

    def __init__(self, starts: Sequence[Tensor]) -> None:
        self.starts = starts
        self.stacked: Tensor | None = None
        self.inputs: Tensor | None = None

    def open(self, block: Tensor) -> None:
        """Begin a block, given by step, client and row. Its clients are the cohort's first."""
        steps, width, self.size = block.shape[:3]
        inputs = block.transpose(0, 1).reshape(width, steps * self.size, -1)
        if self.inputs is None and all(start is self.starts[0] for start in self.starts):
            outputs = product(inputs.flatten(0, 1)[None], self.starts[0].T[None])
            self.outputs = outputs.view(width, steps * self.size, -1)
        else:
            self.outputs = product(inputs, self.weights()[:width].mT)
        self.inputs = inputs
        self.overlaps = torch.bmm(inputs, inputs.mT)
        self.steps = torch.zeros_like(self.outputs)
        self.done = 0

    def apply(self, x: Tensor, bias: Tensor) -> Tensor:
        """x W^T + bias, where `x` is the block's next step."""
        width = len(x)
        new = slice(self.done, self.done + x.shape[1])
        old = slice(self.done)
        out = self.outputs[:width, new]
        if self.done:
            out = torch.baddbmm(out, self.overlaps[:width, new, old], self.steps[:width, old])
        return out + bias

    def step(self, x: Tensor, delta: Tensor, lr: float) -> None:
        """Record one step of SGD from the layer's inputs and the gradient of its outputs."""
        torch.mul(delta, -lr, out=self.steps[: len(x), self.done : self.done + x.shape[1]])
        self.done += self.size

    def weights(self) -> Tensor:
        """Each client's weight after the steps so far."""
        if self.stacked is None:
            self.stacked = torch.stack(list(self.starts))
        if self.inputs is not None:
            self.stacked[: len(self.inputs)].baddbmm_(self.steps.mT, self.inputs)
            self.inputs = None
        return self.stacked
