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


def thin_factor(triangle: Tensor, most_rank: int) -> Tensor | None:
    """F, such that F^T F is the matrix to within rounding. None if it needs over `most_rank` rows.

    This is Cholesky's method with pivoting, on the matrix scaled to a diagonal of ones.
    """
    values = triangle.cpu()
    lengths = values[diagonal(values)].clamp_min(0).sqrt()
    side = len(lengths)
    lower, _ = _lapack("tfttr", values)(side, values.numpy(), uplo="L")
    units = torch.where(lengths > 0, lengths, 1).numpy()
    lower /= units
    lower /= units[:, None]
    tolerance = 100 * torch.finfo(values.dtype).eps
    factorize = _lapack("pstrf", values)
    factor, pivots, rank, _ = factorize(lower, tol=tolerance, lower=True, overwrite_a=True)
    if not 0 < rank <= most_rank:
        return None
    rows = torch.from_numpy(factor[:, :rank].T).triu()
    return rows[:, torch.from_numpy(pivots).argsort()] * lengths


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
