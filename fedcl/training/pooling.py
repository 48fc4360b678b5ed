"""Stacks the clients' `step_inputs`, and keeps what they share once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedcl.core.tensors import Sparse
from fedcl.methods.composition import SparseRows
from fedcl.training.stacking import stack

MOST_ROWS = 3
"""A pool with more than so many times one client's rows costs more arithmetic than it saves."""


@dataclass(frozen=True)
class PooledRows:
    """What a hook sees of its `SparseRows` in a cohort: the matrix `picks @ pool`."""

    picks: Tensor
    """For each of the client's rows, a 1 at its place in the pool."""
    pool: Tensor
    """The distinct rows of all clients."""

    def __rmatmul__(self, coefficients: Tensor) -> Tensor:
        return (coefficients @ self.picks) @ self.pool


def stack_inputs(each: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One method's inputs with a leading client axis."""
    stacked: dict[str, Any] = {}
    for name, first in each[0].items():
        if isinstance(first, SparseRows):
            stacked[name] = _pooled([inputs[name] for inputs in each])
        else:
            stacked |= stack([{name: inputs[name]} for inputs in each])
    return stacked


def _pooled(matrices: Sequence[SparseRows]) -> PooledRows | Tensor:
    every_row = [row for matrix in matrices for row in matrix.rows]
    distinct, places = _distinct(every_row)
    count, length = matrices[0].shape
    if len(distinct) > MOST_ROWS * count or len(distinct) == len(every_row):
        return SparseRows(every_row).dense().view(len(matrices), count, length)
    pool = SparseRows(distinct).dense()
    picks = torch.eye(len(distinct), dtype=pool.dtype)[places].to(pool.device)
    return PooledRows(picks=picks.unflatten(0, (len(matrices), count)), pool=pool[None])


def _distinct(rows: Sequence[Sparse]) -> tuple[list[Sparse], list[int]]:
    """The distinct rows, and each row's place among them. Rows are compared by their values, since
    a checkpoint may turn one object into many."""
    distinct: list[Sparse] = []
    places = []
    by_length: dict[int, list[int]] = defaultdict(list)
    for row in rows:
        candidates = by_length[len(row.index)]
        place = next((at for at in candidates if _are_equal(distinct[at], row)), len(distinct))
        if place == len(distinct):
            distinct.append(row)
            candidates.append(place)
        places.append(place)
    return distinct, places


def _are_equal(left: Sparse, right: Sparse) -> bool:
    pairs = (left.values, right.values), (left.index, right.index)
    return all(one is other or torch.equal(one, other) for one, other in pairs)
