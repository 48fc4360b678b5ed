"""Whole-number arithmetic for cutting rows into shares, with no loop over the shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask


def ranks(groups: Indices) -> Indices:
    """For each row, how many earlier rows are in its group."""
    sizes = np.bincount(groups)
    rank = np.empty_like(groups)
    starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
    rank[np.argsort(groups, kind="stable")] = np.arange(len(groups)) - starts
    return rank


def apportion(total: int, weights: NDArray[Any], rng: np.random.Generator) -> Indices:
    """Counts that sum to `total`, each its exact share rounded up or down.

    The rounding is random and unbiased. Largest remainders would favour the same client for
    every label, and starve those whose shares are all small.
    """
    cumulative = np.cumsum(weights, dtype=np.float64)
    edges = np.floor(cumulative / cumulative[-1] * total + rng.random()).astype(np.int64)
    counts: Indices = np.diff(np.minimum(edges, total), prepend=0)
    return counts


def runs(sizes: Indices) -> Indices:
    """`sizes[0]` zeros, then `sizes[1]` ones, and so on."""
    return np.repeat(np.arange(len(sizes), dtype=np.int64), sizes)


def hold_back(groups: Indices, labels: Indices, fraction: float, rng: np.random.Generator) -> Mask:
    """Marks that share of each group's rows, evenly over its labels, and never all of them."""
    order = np.lexsort((rng.random(len(groups)), labels, groups))
    sorted_groups = groups[order]
    sizes = np.bincount(groups)
    wanted = np.minimum(np.floor(sizes * fraction + 0.5).astype(np.int64), sizes - 1)
    phase = rng.integers(np.maximum(sizes, 1))
    size, step = sizes[sorted_groups], wanted[sorted_groups]
    # Stepping by `wanted` modulo `size` wraps exactly `wanted` times, at even intervals.
    held = np.empty(len(groups), dtype=np.bool_)
    held[order] = (ranks(sorted_groups) * step + phase[sorted_groups]) % size < step
    return held
