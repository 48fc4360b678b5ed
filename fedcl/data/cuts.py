"""Whole-number arithmetic for cutting rows into shares, with no loop over the shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import address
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
    lots = rng.random(len(groups))
    phase = rng.integers(np.maximum(np.bincount(groups), 1))
    return hold_back_by_lot(groups, labels, fraction, lots, phase)


def hold_back_by_lot(
    groups: Indices, labels: Indices, fraction: float, lots: NDArray[Any], phase: Indices
) -> Mask:
    """`hold_back`, given a random number for each row and a random `phase` for each group."""
    order = np.lexsort((lots, labels, groups))
    sorted_groups = groups[order]
    sizes = np.bincount(groups)
    wanted = np.minimum(np.floor(sizes * fraction + 0.5).astype(np.int64), sizes - 1)
    size = sizes[sorted_groups]
    step = wanted[sorted_groups]
    # Stepping by `wanted` modulo `size` wraps exactly `wanted` times, at even intervals.
    held = np.empty(len(groups), dtype=np.bool_)
    held[order] = (ranks(sorted_groups) * step + phase[sorted_groups]) % size < step
    return held


def draw_lots(keys: NDArray[Any], seed: int, purpose: str) -> NDArray[np.uint64]:
    """A random number for each key, whatever the other keys: SplitMix64 (Steele et al. 2014)."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(address(seed, purpose))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed


def hold_back_latest(
    groups: Indices,
    times: NDArray[np.float64],
    fraction: float | NDArray[np.float64],
    ties: NDArray[Any] | None = None,
) -> tuple[Mask, Mask]:
    """Marks the latest share of each group's rows. Rows of one time stay together.

    Where that would leave either side less than half of its share, `ties` order those rows.
    Also marks the rows of the groups that have two times or more, since no other can be cut so.
    """
    order = np.lexsort((times, groups))
    sizes = np.bincount(groups)
    wanted = np.minimum(np.floor(sizes * fraction + 0.5).astype(np.int64), sizes - 1)
    cut = times[order][np.maximum(np.cumsum(sizes) - np.maximum(wanted, 1), 0)][groups]
    since, after = (np.bincount(groups, late, len(sizes)) for late in (times >= cut, times > cut))
    nearer = (since < sizes) & ((since - wanted <= wanted - after) | (after == 0))
    least = wanted / 2
    most = sizes - (sizes - wanted) / 2
    if ties is not None:
        nearer |= (after < least) & (since <= most)
    held = np.where(nearer[groups], times >= cut, times > cut) & (wanted > 0)[groups]
    taken = np.where(nearer, since, after)
    lopsided = ((taken < least) | (taken > most))[groups]
    if ties is not None and lopsided.any():
        rows = np.flatnonzero(lopsided)
        rows = rows[np.lexsort((ties[rows], times[rows]))]
        held[rows] = ranks(groups[rows]) >= (sizes - wanted)[groups[rows]]
    return held, ((since < sizes) | (after > 0))[groups]
