"""Weights that are a gated base, an addition, and a mixture of fixed tensors.

A method that states its `effective` weights in this form has them computed in closed form, as a
`Penalty` is.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.methods.method import Method


@dataclass(frozen=True)
class SparseRows:
    """A step input: a matrix with one flattened tensor in each row, for `coefficients @ matrix`.

    A cohort keeps each distinct row once, and mixes them for all of its clients in one product.
    """

    rows: Sequence[Sparse]

    @property
    def shape(self) -> torch.Size:
        """The shape of the matrix."""
        return torch.Size([len(self.rows), math.prod(self.rows[0].shape)])

    def dense(self) -> Tensor:
        """The matrix as a tensor."""
        matrix = self.rows[0].values.new_zeros(self.shape)
        for row, held in zip(matrix, self.rows, strict=True):
            held.write_to(row)
        return matrix

    def __rmatmul__(self, coefficients: Tensor) -> Tensor:
        return coefficients @ self.dense()


@dataclass(frozen=True, kw_only=True)
class Composed:
    """base * gate + addition + attention @ knowledge. The last term may be left out."""

    base: Tensor
    gate: Tensor
    """One factor for each output unit, shaped to broadcast over the base."""
    addition: Tensor
    attention: Tensor | None = None
    knowledge: Any = None
    """A step input that was given as `SparseRows`."""

    def value(self) -> Tensor:
        """The weight, for one client."""
        value = self.base * self.gate + self.addition
        if self.attention is not None:
            value = value + (self.attention @ self.knowledge).view(value.shape)
        return value


class Composing(Method):
    """A method whose `effective` weights are `Composed`."""

    @abstractmethod
    def composed(self, weights: Tensors, inputs: Tensors) -> dict[str, Composed]:
        """By name, the parts of the tensors that the model runs with."""

    def effective(self, weights: Tensors, inputs: Tensors) -> Tensors:
        return {name: parts.value() for name, parts in self.composed(weights, inputs).items()}
