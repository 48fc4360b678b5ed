"""Whether a column's values in one period are unlike its usual ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np
from numpy.typing import NDArray

FEWEST_VALUES = 10
TIMES = 5
"""A column whose values grow or shrink by this factor may be in another unit."""
SPREADS = 3
"""A column has shifted if its middle moves by this many of its usual standard deviations."""
EMPTIER = 0.4
"""By how much the share of missing values may rise."""


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A column in one period. A figure is None if there are too few values to tell it."""

    missing: float
    size: float | None
    """The median magnitude of the values that are not 0."""
    middle: float | None
    spread: float | None

    @classmethod
    def of(cls, values: NDArray[np.float64]) -> "Profile":
        """The profile of values in which NaN stands for a missing one."""
        known = values[~np.isnan(values)]
        sizes = np.abs(known[known != 0])
        enough = len(known) >= FEWEST_VALUES
        return cls(
            missing=1 - len(known) / len(values),
            size=float(np.median(sizes)) if len(sizes) >= FEWEST_VALUES else None,
            middle=float(np.median(known)) if enough else None,
            spread=float(known.std()) if enough else None,
        )


def drift(now: Profile, earlier: Sequence[Profile]) -> str | None:
    """How a column differs from its `earlier` periods, as the end of a sentence, if it does."""
    missing = _usual([profile.missing for profile in earlier]) or 0
    if now.missing == 1 and missing < 1 - EMPTIER:
        return "is empty"
    if earlier and now.missing > missing + EMPTIER:
        return f"lacks {now.missing:.0%} of its values, where it usually lacks {missing:.0%}"
    if factor := other_unit(now.size, _usual([profile.size for profile in earlier])):
        return f"{factor} usual"
    middle = _usual([profile.middle for profile in earlier])
    spread = _usual([profile.spread for profile in earlier])
    if now.middle is None or middle is None or not spread:
        return None
    if abs(now.middle - middle) > SPREADS * spread:
        return f"lies around {now.middle:.4g}, where it is usually around {middle:.4g}"
    if now.spread == 0 and all(_varies_widely(profile) for profile in earlier):
        return f"is always {now.middle:.4g}"
    return None


def other_unit(size: float | None, usual: float | None) -> str | None:
    """Such as `is about 15 times larger than`, if the two sizes are far apart."""
    if not size or not usual or 1 / TIMES < size / usual < TIMES:
        return None
    factor = float(f"{max(size / usual, usual / size):.2g}")
    return f"is about {factor:,g} times {'larger' if size > usual else 'smaller'} than"


def _varies_widely(profile: Profile) -> bool:
    """A rare flag may well be 0 for a whole period, and a column such as the year is constant."""
    return bool(profile.size and profile.spread and profile.middle)


def _usual(figures: Sequence[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return median(known) if known else None
