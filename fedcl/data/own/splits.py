"""Which of a user's rows are for testing, for validation and for the server.

Each client's rows in each task are cut on their own, by lots that follow from their names. So a
site that holds only its own rows cuts them as a simulation of all sites does, and rows that are
added later do not move the earlier ones.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import address
from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots, hold_back_by_lot, ranks
from fedcl.data.examples import Grouping, Mask
from fedcl.data.own.options import FileOptions
from fedcl.data.own.records import Records


@dataclass(frozen=True)
class Splits:
    """Masks of the test, server and validation rows, and the numbers that they were drawn from."""

    cells: Indices
    """For each row, a number that it shares with the rows of its client in its task."""
    tickets: NDArray[np.uint64]
    """For each row, a number that follows from its client, its task and its place among theirs."""
    test: Mask
    server: Mask
    validation: Mask


def split(records: Records, options: FileOptions, seed: int) -> Splits:
    """Cuts off the test rows, then the server's, and then the validation rows."""
    clients, tasks = records.role("client"), records.role("task")
    pairs = clients.codes * len(tasks.names) + tasks.codes
    _, first, cells = np.unique(pairs, return_index=True, return_inverse=True)
    homes = name_keys(clients, "client") + name_keys(tasks, "task")
    given = records.given_test
    places = ranks(cells) if given is None else 2 * ranks(2 * cells + given) + given
    tickets = homes + places.astype(np.uint64)
    labels = records.role("label").codes

    def hold_back(among: Mask, fraction: float, purpose: str) -> Mask:
        held = np.zeros(len(records), dtype=np.bool_)
        if fraction and among.any():
            lots = draw_lots(tickets[among], seed, purpose)
            phase = draw_lots(homes[first], seed, f"{purpose} phase") >> np.uint64(2)
            held[among] = hold_back_by_lot(
                cells[among], labels[among], fraction, lots, phase.astype(np.int64)
            )
        return held

    everything = np.ones(len(records), dtype=np.bool_)
    test = hold_back(everything, options.test_fraction, "test-rows") if given is None else given
    server = hold_back(~test, options.server_fraction, "server-rows")
    validation = hold_back(~test & ~server, options.validation_fraction, "validation")
    return Splits(cells, tickets, test, server, validation)


def name_keys(groups: Grouping, purpose: str) -> NDArray[np.uint64]:
    """A number for each row's name, the same on every machine. 0 for a missing value."""
    keys = [*(address(0, purpose, name) for name in groups.names), 0]
    return np.array(keys, dtype=np.uint64)[groups.codes]
