"""Reading labels off a model that never saw one.

A reader is given the outputs and the labels of training rows, and labels further outputs. Of
labels with equal votes, the lowest wins.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from fedcl.objectives.base import Probe
from fedcl.objectives.density import Bound

NEIGHBOURS = 5
_ROWS_AT_ONCE = 512


def by_cluster(taught: Tensor, labels: Tensor, outputs: Tensor) -> Tensor:
    """The commonest label in each row's cluster, or -1 if no training row is in it."""
    known = Bound.split(taught)[1]
    asked = Bound.split(outputs)[1]
    votes = one_hot(labels)
    counts = votes.new_zeros(int(torch.cat([known, asked]).max()) + 1, votes.shape[1])
    counts.index_add_(0, known, votes)
    return torch.where(counts.any(1), counts.argmax(1), -1)[asked]


def by_neighbours(taught: Tensor, labels: Tensor, outputs: Tensor) -> Tensor:
    """The commonest label among the training rows with the nearest codes."""
    known = Bound.split(taught)[2].double()
    votes = one_hot(labels)
    found = []
    for asked in Bound.split(outputs)[2].double().split(_ROWS_AT_ONCE):
        nearest = torch.cdist(asked, known).topk(min(NEIGHBOURS, len(known)), largest=False)
        found.append(votes[nearest.indices].sum(1).argmax(1))
    return torch.cat(found)


READERS: dict[Probe, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "cluster": by_cluster,
    "probe": by_neighbours,
}
