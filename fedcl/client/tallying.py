"""Counts a classifier's answers for a group of clients, keeping only what the summary needs."""

from collections.abc import Sequence

import numpy as np

from fedcl.client.messages import Scored, Tally
from fedcl.client.scoring import Answers
from fedcl.data import Indices


def tally(
    model: Scored, answers: Answers, clients: Sequence[int | None], outputs: int, task_known: bool
) -> Tally:
    """The tally of one model. `clients` has each question's client, or None to leave it out.

    `task_known` says that a client's own model is told the task of each row, so that its baseline
    may give another answer in each task.
    """
    owners = np.array([-1 if client is None else client for client in clients], dtype=np.int64)
    question, label, predicted = answers[:, owners[answers[0]] >= 0]
    client = owners[question]
    # Shifted by one, because -1 stands for no answer.
    cells, counts = np.unique(label * (outputs + 1) + predicted + 1, return_counts=True)
    labels, shifted = np.divmod(cells, outputs + 1)
    confusion = tuple(zip(labels.tolist(), (shifted - 1).tolist(), counts.tolist(), strict=True))

    # As in `final`, a client's tasks weigh the same, and so do the rows within a task.
    tasks = np.bincount(owners[np.unique(question)])
    weight = 1 / (np.bincount(question)[question] * tasks[client])
    if model == "global":
        shares = _sums(label, weight)
        return Tally(model, confusion, tuple(zip(*(a.tolist() for a in shares), strict=True)), 0.0)
    keys, sums = _sums((question if task_known else client) * outputs + label, weight)
    starts = np.unique(keys // outputs, return_index=True)[1]
    return Tally(model, confusion, (), float(np.maximum.reduceat(sums, starts).sum()))


def _sums(keys: Indices, weights: np.ndarray) -> tuple[Indices, np.ndarray]:
    """The distinct keys in order, and the total weight of each."""
    distinct, place = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(place, weights)
