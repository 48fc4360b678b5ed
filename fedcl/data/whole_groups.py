"""A simulation's rows where privacy covers groups, each of which must then have one client."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.examples import Examples, Grouping
from fedcl.data.holdings import Holdings
from fedcl.data.partitions import Column, Partition


def in_whole_groups(examples: Examples, clients: int, seed: int) -> tuple[Examples, Partition]:
    """The examples with a client drawn for each group, and the partition that follows it."""
    assert examples.groups is not None
    lots = draw_lots(examples.groups.view(np.uint64), seed, "client of a group")
    owners = Grouping((lots % np.uint64(clients)).astype(np.int64), tuple(map(str, range(clients))))
    groupings = {**examples.groupings, "client": owners}
    return replace(examples, groupings=groupings), Column(kind="column")


def usual_groups(groups: Indices, holdings: Iterable[Holdings], clients: int) -> int:
    """The mean number of groups in a client's training rows of a task, where it has any."""
    shares = (held["train"][client] for held in holdings for client in range(clients))
    counts = [len(np.unique(groups[rows])) for rows in shares if len(rows)]
    return round(float(np.mean(counts or [1])))
