"""Plain SGD on the layer that reads the data, a block of steps at a time.

The inputs X of a block's steps are known before it begins. With D the deltas of its steps so far,
a step's output is x W^T - lr (x X^T) D. So the weight is read once per block, in a product tall
enough to run at full speed, and the steps themselves touch only small matrices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

ROWS = 64
"""A block's rows per client. The products x X^T add ROWS / (2 x outputs) to the arithmetic."""


def pays(weight: Tensor, batch_rows: int) -> bool:
    return 2 * batch_rows <= ROWS <= min(weight.shape) // 2


class LookaheadWeight:
    def __init__(self, starts: Sequence[Tensor]) -> None:
        self.now = list(starts)
        self.own = starts[0].new_empty(len(starts), *starts[0].shape)
        self.inputs: Sequence[Tensor] = ()

    def open(self, block: Tensor) -> None:
        """Begin a block, given by step, client and row. Its clients are the cohort's first."""
        steps, width, self.size = block.shape[:3]
        inputs = block.transpose(0, 1).reshape(width, steps * self.size, -1)
        outputs = inputs.new_empty(*inputs.shape[:2], self.own.shape[1])
        for c in range(max(width, len(self.inputs))):  # both while its weight is in the cache
            self._catch_up(c)
            if c < width:
                torch.mm(inputs[c], self.now[c].T, out=outputs[c])
        self.outputs, self.overlaps = outputs, torch.bmm(inputs, inputs.mT)
        self.inputs, self.steps, self.done = inputs.unbind(), torch.zeros_like(outputs), 0

    def apply(self, x: Tensor, bias: Tensor) -> Tensor:
        """x W^T + bias, where `x` is the block's next step."""
        width, new, old = len(x), slice(self.done, self.done + x.shape[1]), slice(self.done)
        out = self.outputs[:width, new]
        if self.done:
            out = torch.baddbmm(out, self.overlaps[:width, new, old], self.steps[:width, old])
        return out + bias

    def step(self, x: Tensor, delta: Tensor, lr: float) -> None:
        torch.mul(delta, -lr, out=self.steps[: len(x), self.done : self.done + x.shape[1]])
        self.done += self.size

    def weights(self) -> Tensor:
        for c in range(len(self.inputs)):
            self._catch_up(c)
        return self.own

    def _catch_up(self, c: int) -> None:
        if c < len(self.inputs):
            self.now[c] = torch.addmm(self.now[c], self.steps[c].T, self.inputs[c], out=self.own[c])
