"""A classifier's metrics that follow from its confusion matrix.

The matrix is given as the rows of `confusion.csv`: (label, predicted, rows). A prediction of None
is no answer, which is wrong and is not a class. A new metric of this kind is listed in
`names.NEED_OBJECTIVE`, and called from `fedcl.objectives.confusion`.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from fedcl.metrics.continual import mean

Confusion = Iterable[tuple[Hashable, Hashable, int]]


def balanced_accuracy(confusion: Confusion) -> float | None:
    """The mean recall over the labels that have rows. Always giving one of n labels scores 1 / n.

    >>> balanced_accuracy([("ok", "ok", 39), ("fault", "ok", 1)])
    0.5
    """
    right, held, _ = _margins(confusion)
    return mean(right[label] / rows for label, rows in held.items())


def macro_f1(confusion: Confusion) -> float | None:
    """The mean F1 score over the labels that have rows or were predicted.

    >>> macro_f1([("ok", "ok", 3), ("fault", "ok", 2)])
    0.375
    """
    right, held, answered = _margins(confusion)
    return mean(2 * right[label] / rows for label, rows in (held + answered).items())


def _margins(confusion: Confusion) -> tuple[Counter[Hashable], ...]:
    """By label: the rows that are right, that have the label, and that were given it."""
    right = Counter[Hashable]()
    held = Counter[Hashable]()
    answered = Counter[Hashable]()
    for label, predicted, rows in confusion:
        held[label] += rows
        if predicted is not None:
            answered[predicted] += rows
        if predicted == label:
            right[label] += rows
    return right, +held, answered  # The plus drops the labels that have no rows.


def trace_overlap(first: ArrayLike, second: ArrayLike) -> float | None:
    """How alike two tasks' features are, from 0 (orthogonal) to 1. Each has a row per class.

    >>> trace_overlap([[1, 0]], [[1, 1]])
    0.5
    """
    a = np.asarray(first, dtype=float)
    b = np.asarray(second, dtype=float)
    across = np.square(a @ b.T).sum()
    within_a = np.square(a @ a.T).sum()
    within_b = np.square(b @ b.T).sum()
    return float(across / np.sqrt(within_a * within_b)) if within_a and within_b else None
