"""Whether one model is worse than another beyond chance, from their errors on the same rows."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

SIGNIFICANCE = 0.005
"""How often two equally good models may be told apart by one test. A month takes several tests at
each of several sites."""
_FOR_A_READER = 0.025
"""For each direction of a finding that only informs. Together they make the customary 5%."""
_HUGE = 1e100
"""Stands in for an error that is not finite."""
_MOST_UNITS = 256
_FLIPS = 4000

Errors = NDArray[np.float64]
Units = NDArray[np.int64]


def chance_of_rise(rises: Errors, units: Units) -> float:
    """The p-value of a rise in error this large, if the two models were equally good.

    `rises` has each row's error under the new model, less that under the old. Rows with the same
    number in `units` may depend on each other. This is the sign-flip test on the units' sums, which
    assumes no distribution, and is McNemar's exact test where single rows are right or wrong.
    """
    sums = np.bincount(np.unique(units, return_inverse=True)[1], rises)
    sums = sums[sums != 0]
    # Sums of independent units are independent too, so merging them bounds the cost.
    sums = np.bincount(np.arange(len(sums)) % _MOST_UNITS, sums)
    flipped = _signs()[:, : len(sums)] @ sums
    rounding = 1e-9 * np.abs(sums).sum()
    return float((1 + np.sum(flipped >= sums.sum() - rounding)) / (1 + _FLIPS))


def is_worse(
    new: Errors, old: Errors, units: Units, margin: float, significance: float = SIGNIFICANCE
) -> bool:
    """Whether the mean error has risen beyond chance, and by more than `margin`."""
    rises = np.minimum(new, _HUGE) - np.minimum(old, _HUGE)
    if not len(rises) or rises.mean() <= margin:
        return False
    return chance_of_rise(rises, units) <= significance


def is_clearly_lower(errors: Errors, others: Errors, units: Units) -> bool:
    """Whether a report may call a model better than another."""
    return is_worse(others, errors, units, 0, _FOR_A_READER)


def is_harder(errors: Errors, units: Units, others: Errors, other_units: Units) -> bool:
    """Whether one model's `errors` on some rows are larger beyond chance than on `others`."""
    from scipy.stats import mannwhitneyu

    means = unit_means(errors, units), unit_means(others, other_units)
    return bool(mannwhitneyu(*means, alternative="greater").pvalue <= SIGNIFICANCE)


def unit_means(errors: Errors, units: Units) -> Errors:
    """The mean error of each unit."""
    codes = np.unique(units, return_inverse=True)[1]
    return np.bincount(codes, errors) / np.bincount(codes)


@cache
def _signs() -> NDArray[np.float64]:
    """They are the same in every call, so the same errors always get the same verdict."""
    return np.random.default_rng(0).choice([-1.0, 1.0], (_FLIPS, _MOST_UNITS))
