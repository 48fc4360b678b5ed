"""Columns that would flatter a score: row numbers, ids, and other spellings of the answer."""

import re

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.naming import column_key

LEAST_ROWS = 20
"""With fewer rows a column may look like one of these by chance."""
_ID = re.compile(
    r"(.* )?(id|uid|udi|uuid|guid)|no\.|nr\.?|#|index|idx|row( ?(number|no|id|name)s?)?"
    r"|unnamed: 0|(serial|record|case|sample) (number|no|nr)"
)
_GLANCE = 2000


def is_id(name: str) -> bool:
    """Whether a column is named as an id, such as `patient_id` or `SampleID`."""
    return bool(_ID.fullmatch(column_key(name)) or re.search(r"[a-z]I[Dd]$", name))


def counts_rows(values: NDArray[np.float64]) -> bool:
    """Whether these whole numbers go up by one, only ever rise or fall, or are a shuffled count."""
    head = values[:_GLANCE]
    if len(values) < LEAST_ROWS or (head != np.round(head)).any():
        return False
    steps = np.diff(values)
    # A count that starts again in each file or client is one too, but the hour of a day is not.
    restarts = (steps == 1).mean() > 0.99 or (steps > 0).all() or (steps < 0).all()
    dense = np.ptp(values) == len(values) - 1 and len(np.unique(values)) == len(values)
    return bool(restarts or dense)


def recodes_label(values: NDArray[np.float64] | Indices, labels: Indices) -> bool:
    """Whether each label has one value of the column, and no two labels have the same."""
    known = labels >= 0
    if known.sum() < LEAST_ROWS or labels.max() < 1:
        return False
    values = values[known]
    labels = labels[known]
    value_of = np.full(labels.max() + 1, np.nan)
    value_of[labels] = values
    used = value_of[np.bincount(labels) > 0]
    one_each = np.array_equal(value_of[labels], values, equal_nan=True)
    return one_each and 1 < len(np.unique(used)) == len(used) <= len(labels) // 2


def recodes_target(values: NDArray[np.float64], target: NDArray[np.float64]) -> bool:
    """Whether the column puts the rows in the target's order, as another unit or its log does."""
    for rows in (slice(_GLANCE), slice(None)):
        known = ~(np.isnan(values[rows]) | np.isnan(target[rows]))
        order = np.argsort(target[rows][known])
        rise, value_rise = (np.sign(np.diff(each[rows][known][order])) for each in (target, values))
        if np.count_nonzero(rise) < LEAST_ROWS:
            return False
        if not ((value_rise == rise).all() or (value_rise == -rise).all()):
            return False
    return True
