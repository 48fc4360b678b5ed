"""Continual-learning metrics of one client.

`matrix[k][j]` is the client's score on its task j after it finished its task k, both counted
from 0 in its own order. There is one row for each task. Rows may stop at the diagonal, and None
stands for a score that was not taken. A metric with no terms to average is None, never 0.

With `lower_is_better` (a loss, such as NLL) the signs are turned, so that forgetting is still
positive, and transfer negative, when the score gets worse.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

Row = Sequence[float | None]
Matrix = Sequence[Row]


def final(matrix: Matrix) -> float | None:
    """The mean score over all tasks, after the last one.

    >>> final([[0.5], [0.25, 0.75]])
    0.5
    """
    return mean(_at(matrix[-1], j) for j in range(len(matrix)))


def forgetting(matrix: Matrix, *, lower_is_better: bool = False) -> float | None:
    """The mean over earlier tasks of the best score since it was learnt, less the last score.

    >>> forgetting([[0.75], [0.25, 1.0]])
    0.5
    """
    last = len(matrix) - 1
    drops = []
    for j in range(last):
        end = _at(matrix[last], j)
        since = [_gain(_at(matrix[k], j), end, lower_is_better) for k in range(j, last)]
        drops.append(max((drop for drop in since if drop is not None), default=None))
    return mean(drops)


def backward_transfer(matrix: Matrix, *, lower_is_better: bool = False) -> float | None:
    """The mean over earlier tasks of the last score, less the score when it was learnt.

    >>> backward_transfer([[0.75], [0.25, 1.0]])
    -0.5
    """
    earlier = range(len(matrix) - 1)
    return mean(_gain(_at(matrix[-1], j), _at(matrix[j], j), lower_is_better) for j in earlier)


def forward_transfer(
    matrix: Matrix, untrained: Row, *, lower_is_better: bool = False
) -> float | None:
    """The mean over later tasks of the score just before it, less the untrained model's score.

    >>> forward_transfer([[1.0, 0.75], [1.0, 1.0]], untrained=[0.5, 0.5])
    0.25
    """
    later = range(1, len(matrix))
    return mean(_gain(_at(matrix[j - 1], j), _at(untrained, j), lower_is_better) for j in later)


def mean_score(rows: Iterable[tuple[Hashable, float | None]]) -> float | None:
    """The mean over clients of the mean over each one's tasks, from (client, score) pairs."""
    scores: defaultdict[Hashable, list[float | None]] = defaultdict(list)
    for client, score in rows:
        scores[client].append(score)
    return mean(map(mean, scores.values()))


def mean(values: Iterable[float | None]) -> float | None:
    """The mean of the values that are there. A NaN is a result, not a gap, so it spreads."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    # fsum does not depend on the order, but it raises on inf - inf.
    return math.fsum(known) / len(known) if all(map(math.isfinite, known)) else sum(known)


def _at(row: Row, j: int) -> float | None:
    return row[j] if j < len(row) else None


def _gain(score: float | None, over: float | None, lower_is_better: bool) -> float | None:
    if score is None or over is None:
        return None
    return over - score if lower_is_better else score - over
