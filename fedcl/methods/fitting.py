"""Training that a method does by itself between rounds: a generator, a student, a retraining."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.methods.eager import Adam

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    """Examples, as the model takes them."""

    x: Tensor
    """The scaled inputs, of the shape (rows, *input_shape)."""
    y: Tensor
    """The labels or targets, as in a `Step`."""
    closed: Tensor
    """A logit mask of the shape (rows, outputs): 0 for allowed classes and -inf for the others."""

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: Tensor | slice) -> "Sample":
        return Sample(self.x[rows], self.y[rows], self.closed[rows])

    def chunks(self, size: int = 1024) -> Iterator["Sample"]:
        """The examples in order, `size` at a time, to bound the memory of a pass."""
        return (self[start : start + size] for start in range(0, len(self), size))

    def batches(self, size: int, steps: int, draw: np.random.Generator) -> Iterator["Sample"]:
        """Full batches, shuffled anew for each pass. There are none if there are no rows."""
        size = min(size, len(self))
        left = torch.zeros(0, dtype=torch.int64)
        for _ in range(steps if size else 0):
            if len(left) < size:
                left = torch.from_numpy(draw.permutation(len(self))).to(self.x.device)
            yield self[left[:size]]
            left = left[size:]


def fit(
    weights: Tensors, loss: Callable[[Tensors, T], Tensor], batches: Iterable[T], lr: float
) -> Tensors:
    """A copy of `weights` after a step of Adam on `loss(weights, batch)` for each batch."""
    fitted = {name: value.detach().clone().requires_grad_() for name, value in weights.items()}
    adam = Adam(fitted.values(), lr)
    with torch.enable_grad():
        for batch in batches:
            adam.zero_grad()
            loss(fitted, batch).backward()
            adam.step()
    return {name: value.detach() for name, value in fitted.items()}
