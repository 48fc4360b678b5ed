"""Finds the rows of a file among those that were there before, though some were corrected."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots, ranks
from fedcl.data.examples import Mask
from fedcl.data.placements import Entries

HALF = np.uint64(32)
"""The bits in each half of a row's hash."""


def match(old: Entries, keys: NDArray[np.uint64], periods: Indices) -> tuple[Indices, Mask]:
    """For each row of a file, its entry among the `old` or -1, and whether its side is in doubt.

    A row finds its entry by its hash. Failing that, it is the correction of a row that has gone if
    the two alone share half of a hash, or if it stands where that one stood. Any others that have
    gone from a period could still be behind its new rows. So all those are in doubt, and the first
    of them take the entries that are left.
    """
    found = _pair(old["key"], keys)
    for shift in (np.uint64(0), HALF):
        left, new = _unmatched(old, found)
        had, has = (part << shift >> HALF for part in (old["key"][left], keys[new]))
        _correct(found, left, new, had, has, most=1)

    left, new = _unmatched(old, found)
    left = left[~old["gone"][left]]
    matched = np.flatnonzero(found >= 0)
    steps_back = (np.diff(found[matched]) < 0) & (np.diff(periods[matched]) == 0)
    new = new[
        ~np.isin(periods[new], periods[matched[1:][steps_back]])
    ]  # There, places say nothing.
    taken = np.full(len(old), -1)
    taken[found[matched]] = found[matched]
    _correct(found, left, new, _gaps(old["period"], taken)[left], _gaps(periods, found)[new])

    left, new = _unmatched(old, found)
    doubtful = (found < 0) & np.isin(periods, old["period"][left])
    found[doubtful] = np.append(left, -1)[_pair(old["period"][left], periods[doubtful])]
    return found, doubtful


def match_exactly(
    old: Entries, paid: Mask, keys: NDArray[np.uint64], periods: Indices, *, are_ids: bool
) -> Indices:
    """For each row of a file, its entry among the `old` or -1, by `keys` that ignore the date.

    Nothing is guessed, so a row has a bearing only on rows with the same key. A row whose period
    has no entry for it takes a `paid` one from another period. Many rows may have equal values, so
    that entry must have lost its own row, unless the keys are ids.
    """
    order = np.argsort(~paid, kind="stable")  # Of two equal entries, the paid one is taken first.
    had = old["key"][order] + draw_lots(old["period"][order].astype(np.uint64), 0, "period")
    has = keys + draw_lots(periods.astype(np.uint64), 0, "period")
    found: Indices = np.append(order, -1)[_pair(had, has)]
    if are_ids:
        entry_of = dict(zip(old["key"][paid].tolist(), np.flatnonzero(paid).tolist(), strict=True))
        elsewhere = np.array([entry_of.get(key, -1) for key in keys.tolist()], np.int64)
        return np.where(np.append(paid, False)[found] | (elsewhere < 0), found, elsewhere)
    left, new = _unmatched(old, found)
    left = left[paid[left]]
    new = new[::-1]  # The latest period comes first, because its rows are about to be trained.
    found[new] = np.append(left, -1)[_pair(old["key"][left], keys[new])]
    return found


def _unmatched(old: Entries, found: Indices) -> tuple[Indices, Indices]:
    """The entries without a row, and the rows without an entry."""
    return np.delete(np.arange(len(old)), found[found >= 0]), np.flatnonzero(found < 0)


def _correct(
    found: Indices,
    left: Indices,
    new: Indices,
    had: NDArray[Any],
    has: NDArray[Any],
    *,
    most: float = np.inf,
) -> None:
    """Enter in `found` the `new` rows that share a mark with just as many entries that are `left`.

    `had` are the entries' marks, and `has` the rows'. No mark may be shared by more than `most`.
    """
    _, codes = np.unique(np.r_[had, has], return_inverse=True)
    before, now = (np.bincount(part, minlength=len(codes)) for part in np.split(codes, [len(had)]))
    fits = ((before == now) & (now <= most))[codes[len(had) :]]
    found[new[fits]] = left[_pair(had, has[fits])]


def _gaps(periods: NDArray[Any], entries: Indices) -> Indices:
    """A number for each row's period and the entry of the last matched row before it."""
    last = np.maximum.accumulate(np.where(entries >= 0, np.arange(len(entries)), -1))
    gaps: Indices = (periods.astype(np.int64) << 40) + np.append(entries, -1)[last] + 1
    return gaps


def _pair(old: NDArray[Any], new: NDArray[Any]) -> Indices:
    """For each of the `new` values, the place of an equal `old` one or -1. Equals pair in order."""
    _, at_old, at_new = np.intersect1d(_numbered(old), _numbered(new), return_indices=True)
    found = np.full(len(new), -1)
    found[at_new] = at_old
    return found


def _numbered(values: NDArray[Any]) -> NDArray[np.uint64]:
    repeats = ranks(np.unique(values, return_inverse=True)[1])
    return draw_lots(values, 0, "placement") + repeats.astype(np.uint64)
