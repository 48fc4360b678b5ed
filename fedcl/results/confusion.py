"""A classifier's metrics that follow from its confusion matrix.

The matrix is given as the rows of `confusion.csv`: (label, predicted, rows). A prediction of None
is no answer, which is wrong and is not a class.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from fedcl.results.metrics import mean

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
    right, held, answered = Counter[Hashable](), Counter[Hashable](), Counter[Hashable]()
    for label, predicted, rows in confusion:
        held[label] += rows
        if predicted is not None:
            answered[predicted] += rows
        if predicted == label:
            right[label] += rows
    return right, +held, answered
