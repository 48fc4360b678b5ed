"""Symmetric matrices as one triangle, in LAPACK's rectangular full packed layout.

That halves their bytes, and LAPACK multiplies and solves in it as fast as in a whole matrix.
"""

import math
from typing import Any

import torch
from torch import Tensor


def triangle_size(side: int) -> int:
    """How many values the triangle of a matrix with this `side` has."""
    return side * (side + 1) // 2


def add_gram(triangle: Tensor, rows: Tensor) -> None:
    """Add rows^T rows to a triangle on the CPU, in place."""
    given = rows.cpu().contiguous().numpy().T
    total = triangle.numpy()
    _lapack("sfrk", triangle)(*given.shape, 1, given, 1, total, uplo="L", overwrite_c=True)


def diagonal(triangle: Tensor) -> Tensor:
    """Where the matrix's diagonal lies in its triangle."""
    side = math.isqrt(2 * len(triangle))
    even = 1 - side % 2
    height = side + even
    first = torch.arange((side + 1) // 2)
    second = torch.arange(side // 2)
    return torch.cat([first * (height + 1) + even, second * (height + 1) + height * (1 - even)])


def solve(triangle: Tensor, ridge: float, targets: Tensor) -> Tensor | None:
    """The rows of targets (matrix + ridge I)^-1. None unless that sum is positive definite."""
    shifted = triangle.to("cpu", copy=True)
    side = targets.shape[1]
    shifted[diagonal(shifted)] += ridge
    factorize = _lapack("pftrf", shifted)
    substitute = _lapack("pftrs", shifted)
    factor, failed = factorize(side, shifted.numpy(), uplo="L", overwrite_a=True)
    if failed:
        return None
    solution, _ = substitute(side, factor, targets.cpu().numpy().T, uplo="L")
    return torch.from_numpy(solution.T).to(targets.device)


def _lapack(name: str, like: Tensor) -> Any:
    from scipy.linalg import get_lapack_funcs  # Listing the strategies need not wait for SciPy.

    return get_lapack_funcs(name, [like.numpy()])
