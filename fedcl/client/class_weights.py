"""Class weights that follow the labels of the whole federation.

Label c weighs w_c = n / (labels x n_c), where n_c counts its rows at all clients. A client trains
with these weights scaled to a mean of 1, and its update then counts as the total weight of its
rows. For one step of SGD that is the pooled, weighted gradient. Weights that were left unscaled
would be undone by Adam or by clipping, at a client that has only the rare label.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from fedcl.client.messages import Job, Reply


def federation_weights(label_rows: Iterable[Sequence[int]]) -> tuple[float, ...]:
    """Each label's weight, given each client's rows by label. It is 0 for a label without rows.

    Clients are sent these, so they have two digits: nobody's counts can be worked out from them.
    """
    by_client = list(label_rows)
    totals = np.zeros(max(map(len, by_client), default=0))
    for rows in by_client:
        totals[: len(rows)] += rows
    return tuple(float(f"{weight:.2g}") for weight in _inverse_shares(totals))


def client_weights(rows: Sequence[int], federation: Sequence[float]) -> NDArray[np.float64]:
    """The weight of each label at a client with so many `rows` of each. Their mean is 1.

    A client that has a label which the federation has not counted yet balances its own rows.
    """
    counts = np.array(rows, dtype=np.float64)
    weights = _if_all_known(rows, federation)
    if weights is None:
        return _inverse_shares(counts)
    scaled: NDArray[np.float64] = weights * counts.sum() / (weights @ counts)
    return scaled


def weighted_rows(job: Job, reply: Reply) -> int:
    """As how many rows an update counts in an average."""
    weights = _if_all_known(reply.label_rows, job.label_weights)
    if weights is None:
        return reply.examples
    return max(1, round(float(weights @ np.array(reply.label_rows))))


def _inverse_shares(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    even_share = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.where(counts > 0, even_share / np.maximum(counts, 1), 0)


def _if_all_known(rows: Sequence[int], federation: Sequence[float]) -> NDArray[np.float64] | None:
    """The federation's weights of a client's labels, if it has some for all of them."""
    if not any(rows) or len(federation) < len(rows):
        return None
    weights = np.array(federation[: len(rows)])
    return weights if weights[np.flatnonzero(rows)].all() else None
