"""Whether clients' targets differ so much in level that `fedcl init` makes the client an input."""

import math
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fedcl.data import Streams

_MOST_CLIENTS = 100
_LEAST_SHARE = 0.05
_BEYOND_CHANCE = 4
_MOST_ROUNDS = 400


def differ_in_level(streams: "Streams") -> bool:
    """Whether the client alone explains a twentieth of a target's variance, beyond chance.

    A forecast has the level in its own past. A classifier is not told the client, since it would
    learn which site has a label in place of what the label looks like.
    """
    import numpy as np

    targets = streams.catalog.targets
    clients = len(streams.roster.names)
    is_table = bool(streams.catalog.record["columns"])
    if not (is_table and targets and not targets["forecast"] and 1 < clients <= _MOST_CLIENTS):
        return False
    by_task = [streams.shares(task, "train") for task in range(len(streams.catalog.tasks))]
    held = (np.concatenate([shares[client] for shares in by_task]) for client in range(clients))
    parts = [streams.targets(rows) for rows in held if len(rows)]
    pooled = np.concatenate(parts)
    between = sum(len(part) * (part.mean(0) - pooled.mean(0)) ** 2 for part in parts)
    least = max(_LEAST_SHARE * len(pooled), _BEYOND_CHANCE * (len(parts) - 1))
    return bool((between > least * pooled.var(0)).any())


def rounds_for_levels(streams: "Streams") -> int:
    """Only a client itself learns its level, and each merge keeps just its share of that."""
    rows = streams.roster.sizes.sum(1)
    return min(math.ceil(4 * rows.sum() / rows[rows > 0].min()), _MOST_ROUNDS)
