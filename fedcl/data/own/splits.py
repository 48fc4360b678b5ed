"""Which of a user's rows are for testing, for validation and for the server.

Each client's rows in each task are cut on their own, by time or by lots that follow from their
names. So a site that holds only its own rows cuts them as a simulation of all sites does, and the
rows of later tasks do not move the earlier ones.
"""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots, hold_back_by_lot, hold_back_latest, ranks
from fedcl.data.examples import Grouping, Mask
from fedcl.data.own.options import FileOptions
from fedcl.data.own.records import Records
from fedcl.data.own.runs import cells_in_runs, run_numbers

TRAIN, TEST, SERVER, VALIDATION = range(4)
"""The sides of the split, as `Placements` store them."""
_log = logging.getLogger(__name__)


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

    @property
    def sides(self) -> Indices:
        """Each row's side."""
        held = [self.test, self.server, self.validation]
        return np.select(held, [TEST, SERVER, VALIDATION], TRAIN)

    def with_sides(self, sides: Indices) -> "Splits":
        """The same rows on other sides."""
        return replace(
            self, test=sides == TEST, server=sides == SERVER, validation=sides == VALIDATION
        )

    def take(self, rows: Indices) -> "Splits":
        """Selects rows."""
        return Splits(**{name: values[rows] for name, values in vars(self).items()})


def split(records: Records, options: FileOptions, seed: int) -> Splits:
    """Cuts off the test rows, then the server's, and then the validation rows."""
    clients = records.role("client")
    tasks = records.role("task")
    pairs = clients.codes * len(tasks.names) + tasks.codes
    _, first, cells = np.unique(pairs, return_index=True, return_inverse=True)
    homes = name_keys(clients, "client") + name_keys(tasks, "task")
    given = records.given_test
    labels = records.role("label").codes
    groups = records.roles.get("group")
    places = ranks(cells) if given is None else 2 * ranks(2 * cells + given) + given
    tickets = homes + places.astype(np.uint64)
    times = records.time
    if times is None and (options.split == "time" or (options.window and groups is None)):
        times = np.arange(len(records), dtype=np.float64)
    if options.split in ("random", "group"):
        times = None
    units = np.arange(len(records))
    keys = tickets
    if groups is not None:  # A group is cut as one row: its first.
        order = np.lexsort([cells] if times is None else [times, cells])
        within = (clients.codes * len(groups.names) + groups.codes)[order]
        units = order[np.unique(within, return_index=True)[1]]
        keys = name_keys(groups, "group")
    in_runs = _in_runs(records, cells, options)

    def hold_back(among: Mask, fraction: float, purpose: str) -> Mask:
        held = np.zeros(len(records), dtype=np.bool_)
        rows = units[among[units]]
        if not (fraction and len(rows)):
            return held
        sizes = np.bincount(cells[rows])
        # A client with a few groups gives up one, however small the share.
        share = fraction if groups is None else np.maximum(fraction, 0.6 / np.maximum(sizes, 1))
        if times is not None:
            ties = draw_lots(keys[rows], seed, purpose) if records.ordering > 1 else None
            held[rows], ordered = hold_back_latest(cells[rows], times[rows], share, ties)
            rows = rows[~ordered]
        if len(running := rows[in_runs[cells[rows]]]):
            held[running] = _last_runs(cells[running], labels[running], fraction)
            rows = rows[~in_runs[cells[rows]]]
        lots = draw_lots(keys[rows], seed, purpose)
        if groups is None:
            phase = draw_lots(homes[first], seed, f"{purpose} phase") >> np.uint64(2)
            held[rows] = hold_back_by_lot(
                cells[rows], labels[rows], fraction, lots, phase.astype(np.int64)
            )
        elif len(rows):  # By name alone, so that sites which share a group mostly agree on it.
            cell_shares = np.asarray(share)[: cells[rows].max() + 1]
            held[rows] = hold_back_latest(cells[rows], lots.astype(np.float64), cell_shares)[0]
        return held if groups is None else np.isin(groups.codes, groups.codes[held]) & among

    everything = np.ones(len(records), dtype=np.bool_)
    test = hold_back(everything, options.test_fraction, "test-rows") if given is None else given
    if given is not None and groups is not None:
        _check_apart(records, groups, given)
    validation = records.given_validation
    kept = test if validation is None else test | validation
    server = hold_back(~kept, options.server_fraction, "server-rows")
    if validation is None:
        validation = hold_back(~test & ~server, options.validation_fraction, "validation")
    return Splits(cells, tickets, test, server, validation)


def _in_runs(records: Records, cells: Indices, options: FileOptions) -> Mask:
    """By cell, whether nothing but the file's order says that its rows come in runs."""
    nowhere = np.zeros(int(cells.max(initial=0)) + 1, np.bool_)
    if records.ordering < 2 or options.split or options.length or "group" in records.roles:
        return nowhere
    untimed = np.ones(len(records), np.bool_)
    if records.time is not None:
        some_time = np.zeros(len(nowhere))
        some_time[cells] = records.time
        untimed = np.bincount(cells, records.time != some_time[cells])[cells] == 0
    if records.given_test is not None:
        untimed &= ~records.given_test & bool(options.validation_fraction)
    if not untimed.any():
        return nowhere
    found = cells_in_runs(records, cells, np.flatnonzero(untimed))
    if not found.any():
        return found
    note = "%s: the rows come in runs, in which neighbours are alike, "
    if options.public:  # No row may decide how the others are split.
        _log.warning(note + "so scores will flatter. Set data.split: time.", options.path.name)
        return nowhere
    _log.warning(
        note + "so the last ones are held out. data.split changes that.", options.path.name
    )
    return found


def _last_runs(cells: Indices, labels: Indices, fraction: float) -> Mask:
    """Marks each label's last runs in each cell, or the end of its run if it has too few."""
    kinds = np.unique(cells * (labels.max() + 1) + labels, return_inverse=True)[1]
    return hold_back_latest(kinds, run_numbers(cells, labels), fraction, np.arange(len(cells)))[0]


def name_keys(groups: Grouping, purpose: str) -> NDArray[np.uint64]:
    """A number for each row's name, the same on every machine. 0 for a missing value."""
    keys = [*(address(0, purpose, name) for name in groups.names), 0]
    return np.array(keys, dtype=np.uint64)[groups.codes]


def _check_apart(records: Records, groups: Grouping, test: Mask) -> None:
    within = records.role("client").codes * len(groups.names) + groups.codes
    for row in np.flatnonzero(test & np.isin(within, within[~test]))[:1]:
        name = groups.names[groups.codes[row]]
        cause = f"{records.place(row)}: the group '{name}' is among the training rows too"
        raise InputError(cause, "data.group")
