"""The one metric that clients work out themselves, so that their features never leave them."""

import numpy as np
from numpy.typing import ArrayLike


def trace_overlap(first: ArrayLike, second: ArrayLike) -> float | None:
    """How alike two tasks' features are, from 0 (orthogonal) to 1. Each has a row per class.

    >>> trace_overlap([[1, 0]], [[1, 1]])
    0.5
    """
    a, b = np.asarray(first, dtype=float), np.asarray(second, dtype=float)
    across, within_a, within_b = (np.square(f @ g.T).sum() for f, g in ((a, b), (a, a), (b, b)))
    return float(across / np.sqrt(within_a * within_b)) if within_a and within_b else None
