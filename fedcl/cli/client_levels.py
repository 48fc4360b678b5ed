"""How much clients' targets differ, and what `fedcl init` does about that."""

import math

import numpy as np
from numpy.typing import NDArray

from fedcl.data import Streams

_MOST_CLIENTS = 100
_LEAST_SHARE = 0.05
_BEYOND_CHANCE = 4
_MOST_ROUNDS = 400
_UNLIKE_SPREADS = 10


def differ_in_level(streams: Streams) -> bool:
    """Whether the client alone explains a twentieth of a target's variance, beyond chance.

    A forecast has the level in its own past. A classifier is not told the client, since it would
    learn which site has a label in place of what the label looks like.
    """
    targets = streams.catalog.targets
    is_table = bool(streams.catalog.record["columns"])
    is_few = len(streams.roster.names) <= _MOST_CLIENTS
    are_numbers = streams.catalog.target_kind == "numbers"
    if not (is_table and is_few and are_numbers and targets and not targets["forecast"]):
        return False
    parts = _targets_by_client(streams)
    pooled = np.concatenate(parts)
    between = sum(len(part) * (part.mean(0) - pooled.mean(0)) ** 2 for part in parts)
    least = max(_LEAST_SHARE * len(pooled), _BEYOND_CHANCE * (len(parts) - 1))
    return bool((between > least * pooled.var(0)).any())


def differ_in_size(streams: Streams) -> bool:
    """Whether a target varies ten times as much at one client as at another."""
    spreads = np.array([part.std(0) for part in _targets_by_client(streams)])
    return bool((spreads.max(0) > _UNLIKE_SPREADS * spreads.min(0)).any())


def rounds_for_levels(streams: Streams) -> int:
    """Only a client itself learns its level, and each merge keeps just its share of that."""
    rows = streams.roster.sizes.sum(1)
    return min(math.ceil(4 * rows.sum() / rows[rows > 0].min()), _MOST_ROUNDS)


def _targets_by_client(streams: Streams) -> list[NDArray[np.float64]]:
    by_task = [streams.shares(task, "train") for task in range(len(streams.catalog.tasks))]
    clients = range(len(streams.roster.names))
    held = (np.concatenate([shares[client] for shares in by_task]) for client in clients)
    return [streams.targets(rows) for rows in held if len(rows)]
