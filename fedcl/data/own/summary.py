"""What can be said of a user's rows without showing one."""

import math
from collections.abc import Collection, Sequence
from statistics import median

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import address
from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.examples import Grouping, Mask
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key
from fedcl.data.own.groups import recode
from fedcl.data.own.masks import values_in
from fedcl.data.own.moments import earliest_moments
from fedcl.data.own.options import FileOptions
from fedcl.data.own.records import Records
from fedcl.data.own.series import Series
from fedcl.data.own.splits import Splits, name_keys
from fedcl.data.own.terms import (
    DIGESTS,
    LEAST_ROWS,
    MOST_CATEGORIES,
    Agreement,
    Cell,
    Part,
    Summary,
)


def summarise(
    records: Records,
    splits: Splits,
    options: FileOptions,
    terms: Agreement | None,
    late: Mask,
    *,
    disclosed: bool = False,
) -> Summary:
    """Counts each client's rows and labels by period, and measures its first training rows.

    It leaves out the categories that the `terms` have, and lists the labels of the `late` rows. A
    summary that will be `disclosed` withholds the moments, digests and labels of a few rows.
    """
    least = LEAST_ROWS if disclosed else 0
    clients = records.role("client")
    labels = records.role("label")
    training = ~splits.test & ~splits.validation
    shares = Shares.of(np.arange(len(records)), clients.codes, len(clients.names))
    parts = {}
    for client, cells in _cells(records, splits, training, terms, least).items():
        rows = shares[client]
        sizes = {period: cell.train for period, cell in cells.items()}
        first, varied = earliest_moments(records, rows[training[rows]], sizes, least)
        late_codes = labels.codes[rows[late[rows]]]
        tells_labels = "label" in records.roles and len(late_codes) >= least
        parts[clients.names[client]] = Part(
            **dict(first),
            cells=cells,
            varied=varied,
            late_labels=tuple(labels.names[c] for c in np.unique(late_codes) if tells_labels),
        )
    series = Series.of(records) if options.length else None
    return Summary(
        shape=() if records.features else records.values.shape[1:],
        full_scale=records.full_scale,
        binary=all(((block == 0) | (block == 1)).all() for _, block in records.blocks())
        and records.full_scale == 1,
        features=records.features,
        categories=dict.fromkeys(records.categories, ()),
        period=records.period,
        files=dict(records.files),
        parts=parts,
        targets=records.target_names,
        target_kind=records.target_kind,
        target_shape=() if records.arrays is None else records.arrays.shape[1:],
        step=median(series.steps.values()) if series and series.steps else None,
        closed=series.closed if series else (),
        time=records.time_columns,
        left_out=records.left_out,
    )


def _cells(
    records: Records, splits: Splits, training: Mask, terms: Agreement | None, least: int
) -> dict[int, dict[str, Cell]]:
    clients = records.role("client")
    tasks = records.role("task")
    cells = splits.cells
    count = int(splits.cells.max()) + 1
    test = np.bincount(cells[splits.test], minlength=count).tolist()
    train = np.bincount(cells[~splits.test], minlength=count).tolist()
    digests = np.zeros(count, dtype=np.uint64)
    np.add.at(digests, cells, row_digests(records, splits.tickets))
    labels = {}
    if "label" in records.roles:
        labels = _names_by_cell(records.roles["label"], cells, np.arange(len(cells)))
    if records.target_kind == "masks" and records.arrays is not None:
        shares = Shares.of(np.arange(len(cells)), cells, count)
        labels = {at: list(map(str, values_in(records.arrays[shares[at]]))) for at in range(count)}
    agreed = {column_key(name): v for name, v in terms.categories.items()} if terms else {}
    categories = {}
    for name, groups in records.categories.items():
        is_new = (groups.codes >= 0) & (recode(groups, agreed.get(column_key(name), ())) < 0)
        categories[name] = _names_by_cell(groups, cells, np.flatnonzero(training & is_new))
    found: dict[int, dict[str, Cell]] = {}
    for at, row in zip(*np.unique(cells, return_index=True), strict=True):
        found.setdefault(int(clients.codes[row]), {})[tasks.names[tasks.codes[row]]] = Cell(
            train=train[at],
            test=test[at],
            labels=tuple(labels.get(at, ())),
            digest=int(digests[at]) % DIGESTS if train[at] + test[at] >= least else 0,
            categories={
                name: tuple(values[at][:MOST_CATEGORIES])
                for name, values in categories.items()
                if at in values
            },
        )
    return found


def _names_by_cell(groups: Grouping, cells: Indices, rows: Indices) -> dict[int, list[str]]:
    found: dict[int, list[str]] = {}
    for pair in np.unique(cells[rows] * len(groups.names) + groups.codes[rows]).tolist():
        cell, code = divmod(pair, len(groups.names))
        found.setdefault(cell, []).append(groups.names[code])
    return found


def row_digests(records: Records, tickets: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of values, not of their spelling. They notice an edit, and are no proof against a forger."""
    total = tickets + name_keys(records.role("label"), "label") + records.array_digests()
    for name, groups in records.categories.items():
        total += name_keys(groups, column_key(name))
    if records.texts is not None:
        total += name_keys(records.texts, "text")
    for values in () if records.targets is None else records.targets.T:
        total = total * np.uint64(3) + np.nan_to_num(values).view(np.uint64)
    total += number_digests(records, [set(map(column_key, records.numeric))])[:, 0]
    return draw_lots(total, 0, "digest")


def number_digests(records: Records, parts: Sequence[Collection[str]]) -> NDArray[np.uint64]:
    """[rows, parts]: a digest of the number columns whose keys each part has, or of an array."""
    if records.features:
        keys = np.array([address(0, column_key(name)) for name in records.numeric], np.uint64)
    else:
        keys = np.arange(math.prod(records.values.shape[1:]), dtype=np.uint64)
    weights = np.tile(draw_lots(keys, 0, "digest")[:, None] | np.uint64(1), len(parts))
    for at, name in enumerate(records.numeric):
        # The last bits of an encoder's features depend on the machine.
        weights[at, [name in records.encoded or column_key(name) not in p for p in parts]] = 0
    digests = np.empty((len(records), len(parts)), np.uint64)
    for rows, block in records.blocks():
        bits = block.view(np.uint64) + np.uint64(1)
        bits[np.isnan(block)] = 0
        bits ^= bits >> np.uint64(32)
        digests[rows] = bits.reshape(len(rows), len(weights)) @ weights
    return digests
