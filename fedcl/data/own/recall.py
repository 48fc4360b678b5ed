"""Recognises the rows of a file that has grown or changed, so that each keeps its side."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.examples import Mask
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key
from fedcl.data.own.matching import HALF, match, match_exactly
from fedcl.data.own.records import Records
from fedcl.data.own.splits import TRAIN, Splits, name_keys
from fedcl.data.own.summary import number_digests
from fedcl.data.own.terms import Agreement
from fedcl.data.placements import Placements

Memory = Mapping[str, Placements]
"""By client."""
Cutter = Callable[[Records], Splits]
"""Splits rows of which none has a side yet."""
_UNKNOWN = -1


@dataclass(frozen=True, kw_only=True)
class Recalled:
    """A file's rows beside the memory of them."""

    records: Records
    memory: Memory
    splits: Splits
    entries: Indices
    """For each row, its place in its client's `Placements.entries`, or -1 if it is new."""
    keys: NDArray[np.uint64] | None
    """The rows' hashes, if there was any entry to compare them with."""
    once: bool
    """Whether a row that may have been trained on must stay in that task. Privacy needs that."""


def recall(
    records: Records,
    memory: Memory,
    terms: Agreement | None,
    cut: Cutter,
    *,
    by_row: bool = False,
    once: bool = False,
) -> Recalled:
    """Find each row in the memory, and split those that are new.

    `by_row` leaves the side of every new row to `cut`, whatever became of the other rows. Under
    `once`, a row finds its entry by its `lasting_keys` alone.
    """
    once = once and "task" in records.roles
    splits = cut(records)
    entries = np.full(len(records), -1)
    remembers = any(found.rows or (once and found.trained) for found in memory.values())
    recalled = partial(Recalled, records=records, memory=memory, entries=entries, once=once)
    if terms is None or not remembers:
        return recalled(splits=splits, keys=None)
    keys = lasting_keys(records, terms) if once else row_keys(records, terms)
    sides = np.full(len(records), _UNKNOWN)
    doubtful = np.zeros(len(records), np.bool_)
    for client, rows in rows_by_client(records):
        if client not in memory:
            continue
        placements = memory[client]
        old = placements.entries
        names = list(placements.names)
        periods = period_codes(records, rows, names)
        has_ids = records.ids is not None
        if once and by_row:  # A guess would depend on the other rows.
            alike = np.full(len(rows), -1)
            is_paid = np.isin(periods, codes_in(names, list(placements.paid_periods)))
            doubtful[rows] = is_paid & (not has_ids)
        else:
            alike, doubtful[rows] = match(old, keys[rows], periods)
        entries[rows] = alike
        if once:
            paid = placements.is_in_trained_task(old)
            entries[rows] = match_exactly(old, paid, keys[rows], periods, are_ids=has_ids)
            alike = np.where(entries[rows] >= 0, entries[rows], alike)
            doubtful[rows] &= entries[rows] < 0
        is_known = (alike >= 0) & ~doubtful[rows]
        sides[rows[is_known]] = old["side"][alike[is_known]]
    if not by_row:
        _keep_groups_together(records, sides)
        # Such a row may be one that was learned, in another form, so it must not be scored.
        sides[doubtful & (sides == _UNKNOWN)] = TRAIN
        _keep_groups_together(records, sides)
    elif once and "group" not in records.roles:
        sides[doubtful] = TRAIN
    if len(new := np.flatnonzero(sides == _UNKNOWN)):
        sides[new] = cut(records.take(new)).sides
    splits = splits.with_sides(sides)
    if records.given_test is not None:
        splits = replace(splits, test=records.given_test)
    if records.given_validation is not None:
        splits = replace(splits, validation=records.given_validation)
    return recalled(splits=splits, keys=keys)


def row_keys(records: Records, terms: Agreement) -> NDArray[np.uint64]:
    """A hash of each row's period, time, answer and agreed inputs.

    Each half of its bits covers half of the columns, so that a correction leaves one as it was.
    """
    columns = sorted(map(column_key, terms.features))
    parts = [set(columns[::2]), set(columns[1::2])]
    halves = number_digests(records, parts) + name_keys(records.role("task"), "task")[:, None]
    for name, groups in records.categories.items():
        for half, part in enumerate(parts):
            if column_key(name) in part:
                halves[:, half] += name_keys(groups, column_key(name))
    if records.texts is not None:
        halves[:, 0] += name_keys(records.texts, "text")
    if records.given_test is not None:
        halves += records.given_test[:, None]
    halves[:, 1] += name_keys(records.role("label"), "label") + records.array_digests()
    numbers = [] if records.targets is None else list(records.targets.T)
    for values in numbers if records.time is None else [records.time, *numbers]:
        halves[:, 1] = draw_lots(halves[:, 1] + np.nan_to_num(values).view(np.uint64), 0, "key")
    short = draw_lots(halves, 0, "key") >> HALF
    keys: NDArray[np.uint64] = (short[:, 0] << HALF) | short[:, 1]
    return keys


def lasting_keys(records: Records, terms: Agreement) -> NDArray[np.uint64]:
    """A hash that a corrected date leaves as it is: of each row's id, or else of its values."""
    roles = dict(records.roles)
    del roles["task"]
    keys = records.ids
    if keys is None:
        keys = row_keys(replace(records, roles=roles, time=None, given_test=None), terms)
    return keys + name_keys(roles["group"], "group") if records.groups_apart else keys


def rows_by_client(records: Records) -> Iterator[tuple[str, Indices]]:
    """Each client that has rows, and these in the order of their periods, times and file."""
    clients = records.role("client")
    tasks = records.role("task").codes
    order = np.lexsort([tasks] if records.time is None else [records.time, tasks])
    shares = Shares.of(order, clients.codes[order], len(clients.names))
    for code in np.flatnonzero(shares.sizes).tolist():
        yield clients.names[code], shares[code]


def period_codes(records: Records, rows: Indices, names: list[str]) -> Indices:
    """The place of each row's period in `names`, which gains the periods that it lacks."""
    periods = records.role("task")
    used, codes = np.unique(periods.codes[rows], return_inverse=True)
    return codes_in(names, [periods.names[code] for code in used])[codes]


def codes_in(names: list[str], wanted: list[str]) -> Indices:
    """The places of the `wanted` in `names`, which gains those that it lacks."""
    names[:] = dict.fromkeys([*names, *wanted])
    places = {name: at for at, name in enumerate(names)}
    return np.array([places[name] for name in wanted], np.int64)


def _keep_groups_together(records: Records, sides: Indices) -> None:
    """Give each row without a side that of its group's other rows, in place."""
    if (groups := records.roles.get("group")) is None:
        return
    unknown: Mask = sides == _UNKNOWN
    of_group = np.full(len(groups.names), _UNKNOWN)
    of_group[groups.codes[~unknown]] = sides[~unknown]
    sides[unknown] = of_group[groups.codes[unknown]]
