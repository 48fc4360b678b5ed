"""What the layout of a table, or the names of its files, say of its sites and its periods."""

import re

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.naming import in_sequence, month_number
from fedcl.data.own.times import DAY_S

_PERIOD_WORDS = {"day", "week", "w", "month", "quarter", "q", "year"}
_YEAR = re.compile(r"(19|20)\d\d(\d\d){0,2}")
_PARTS_OF_A_DAY = (24, 48, 96)


def are_periods(stems: list[str]) -> bool:
    """Whether files are named after periods, as `sales_2024-03`, `March` or `week 7` are."""
    names = [_pieces(stem) for stem in stems]
    if len(names) < 2:
        return False
    common = set.intersection(*map(set, names))
    for pieces in names:
        varying = [piece for piece in pieces if piece not in common]
        if not all(piece.isdecimal() or month_number(piece) for piece in varying):
            return False
        is_dated = _PERIOD_WORDS.intersection(pieces) or any(map(month_number, varying))
        # `03` may be a month of the year beside it, but in `site_3_2024` the 3 is a site.
        has_year = any(map(_YEAR.fullmatch, pieces)) and all(len(piece) > 1 for piece in varying)
        if not (is_dated or has_year):
            return False
    return True


def sort_in_time(stems: list[str]) -> bool:
    """Whether the names of periods come in the order of their times as tasks."""

    def when(stem: str) -> tuple[list[int], list[int]]:
        pieces = _pieces(stem)
        years = [int(piece) for piece in pieces if _YEAR.fullmatch(piece)]
        return years, [int(p) if p.isdecimal() else month_number(p) or 0 for p in pieces]

    return sorted(stems, key=in_sequence) == sorted(stems, key=when)


def tells_apart(codes: Indices, times: NDArray[np.float64]) -> bool:
    """Whether several rows share each time, and this column has one value for each of them."""
    moments = np.unique(times, return_inverse=True)[1]
    sizes = np.bincount(moments)
    values = int(codes.max()) + 1
    if values in _PARTS_OF_A_DAY and not np.nansum(times % DAY_S):
        return False
    if sizes.mean() < 1.5 or values > 2 * sizes.max():
        return False
    return len(np.unique(moments * (values + 1) + codes)) >= 0.99 * len(codes)


def in_blocks(codes: Indices) -> bool:
    """Whether the rows of each value lie together, as when the sites' files were joined."""
    return bool(np.count_nonzero(np.diff(codes)) == codes.max())


def _pieces(stem: str) -> list[str]:
    return re.findall(r"[0-9]{1,18}|[^\W\d_]+", stem.casefold())
