"""Scores of how well a model ranks rows, worked out from histograms that add up over clients.

Rows in one bin count as tied.
"""

import numpy as np
from numpy.typing import ArrayLike


def auroc(negatives: ArrayLike, positives: ArrayLike) -> float | None:
    """The chance that a positive row is ranked above a negative one, with a tie as half.

    Each argument has the number of such rows in each bin, from the lowest bin up.

    >>> auroc([2, 1, 0], [0, 1, 1])
    0.9166666666666666
    """
    negatives = np.asarray(negatives, float)
    positives = np.asarray(positives, float)
    pairs = negatives.sum() * positives.sum()
    beaten = negatives.cumsum() - negatives / 2
    return float((positives * beaten).sum() / pairs) if pairs else None


def auprc(negatives: ArrayLike, positives: ArrayLike) -> float | None:
    """Average precision: the mean, over positive rows, of the precision at that row's bin.

    >>> auprc([2, 1, 0], [0, 1, 1])
    0.8333333333333333
    """
    negatives = np.asarray(negatives, float)[::-1]
    positives = np.asarray(positives, float)[::-1]
    if not (negatives.any() and positives.any()):
        return None
    precision = positives.cumsum() / np.maximum((positives + negatives).cumsum(), 1)
    return float((positives * precision).sum() / positives.sum())


def c_index(censored: ArrayLike, events: ArrayLike) -> float | None:
    """Harrell's C: of two rows, the chance that the one whose event came first has more risk.

    Each argument counts rows by the bin of their duration, and then by that of their risk. A row
    that was censored in the bin of another's event has outlived it.

    >>> c_index([[0, 0], [1, 1]], [[0, 1], [0, 0]])
    0.75
    """
    censored = np.asarray(censored, float)
    events = np.asarray(events, float)
    occupied = np.ix_((censored + events).any(1), (censored + events).any(0))
    censored = censored[occupied]
    events = events[occupied]
    outliving = (censored + events)[::-1].cumsum(0)[::-1] - events
    pairs = (events.sum(1) * outliving.sum(1)).sum()
    with_less_risk = outliving.cumsum(1) - outliving / 2
    return float((events * with_less_risk).sum() / pairs) if pairs else None
