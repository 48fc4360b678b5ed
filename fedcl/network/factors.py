"""A matrix as the product of two thin ones, and a product that is the same on every machine."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Factors(NamedTuple):
    """The matrix is about `left.T @ right`. The rows of `left` are orthonormal, and those of
    `right` are orthogonal, with the singular values as their lengths, the largest first."""

    left: Tensor
    right: Tensor


def as_matrix(tensor: Tensor) -> Tensor:
    """A kernel with a row for each output. Any other tensor is a single row."""
    return tensor.reshape(len(tensor) if tensor.ndim > 1 else 1, -1)


def largest_magnitude(tensor: Tensor) -> float:
    """The largest absolute value of a tensor that is not empty. It is NaN if any value is."""
    lowest, highest = torch.aminmax(tensor)
    return max(-float(lowest), float(highest))


def leading_factors(matrix: Tensor, rank: int, rng: np.random.Generator) -> Factors:
    """The `rank` strongest directions of a matrix with no more rows than columns.

    They are found by subspace iteration, or exactly where that costs no more. The fourth powers of
    the matrix's values must be within the range of its type.
    """
    basis = None
    projected = matrix
    if 2 * rank < len(matrix):
        start = rng.standard_normal((len(matrix), rank), dtype=np.float32)
        projected = torch.from_numpy(start).to(matrix).T @ matrix
        basis = torch.linalg.qr(matrix @ projected.T).Q
        projected = basis.T @ matrix
    rotation = torch.linalg.eigh(projected @ projected.T).eigenvectors.flip(1)[:, :rank].T
    left = rotation if basis is None else rotation @ basis.T
    # An eigenvector's sign is arbitrary, and each library has its own habit.
    signs = left.sum(1, keepdim=True).sign().add_(0.5).sign_()
    return Factors(left * signs, (rotation * signs) @ projected)


def exact_product(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right` in float64, for whole numbers whose sums of products stay below 2**53.

    No step rounds, so the order in which a machine adds changes no bit.
    """
    return left.double().T @ right.double()
