"""What can be said of a user's rows without showing one."""

import math
from dataclasses import replace
from statistics import median

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import address
from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key
from fedcl.data.own.agreement import DIGESTS
from fedcl.data.own.options import FileOptions
from fedcl.data.own.records import Records
from fedcl.data.own.series import Series
from fedcl.data.own.splits import Splits, name_keys
from fedcl.data.own.terms import LEAST_ROWS, Cell, Part, Summary


def summarise(
    records: Records, splits: Splits, options: FileOptions, disclosed: bool = False
) -> Summary:
    """Counts each client's rows and labels by task, and measures its training rows' moments.

    A summary that will be `disclosed` withholds the moments and digests of a few rows.
    """
    least = LEAST_ROWS if disclosed else 0
    clients = records.role("client")
    train = np.flatnonzero(~splits.test & ~splits.validation)
    shares = Shares.of(train, clients.codes[train], len(clients.names))
    parts = {}
    for client, cells in _cells(records, splits, least).items():
        found = _moments(records, shares[client])
        if records.targets is not None:
            found = np.hstack(
                [found, _moments(replace(records, values=records.targets), shares[client])]
            )
        found[:, found[0] < least] = 0
        count = found[0].astype(int).tolist()
        mean = found[1].tolist()
        squares = found[2].tolist()
        parts[clients.names[client]] = Part(cells=cells, count=count, mean=mean, squares=squares)
    return Summary(
        shape=() if records.features else records.values.shape[1:],
        full_scale=records.full_scale,
        binary=all(((block == 0) | (block == 1)).all() for _, block in records.blocks())
        and records.full_scale == 1,
        features=records.features,
        categories={
            name: tuple(groups.names[code] for code in np.unique(groups.codes[train]) if code >= 0)
            for name, groups in records.categories.items()
        },
        period=records.period,
        files=dict(records.files),
        parts=parts,
        targets=records.target_names,
        step=median(steps)
        if options.length and (steps := Series.of(records).steps.values())
        else None,
        left_out=records.left_out,
    )


def _cells(records: Records, splits: Splits, least: int) -> dict[int, dict[str, Cell]]:
    clients = records.role("client")
    tasks = records.role("task")
    labels = records.role("label")
    cells = splits.cells
    count = int(splits.cells.max()) + 1
    test = np.bincount(cells[splits.test], minlength=count).tolist()
    train = np.bincount(cells[~splits.test], minlength=count).tolist()
    digests = np.zeros(count, dtype=np.uint64)
    member = np.empty(count, dtype=np.int64)
    np.add.at(digests, cells, row_digests(records, splits.tickets))
    member[cells] = np.arange(len(cells))
    held: list[list[str]] = [[] for _ in range(count)]
    if "label" in records.roles:
        for pair in np.unique(cells * len(labels.names) + labels.codes).tolist():
            held[pair // len(labels.names)].append(labels.names[pair % len(labels.names)])
    found: dict[int, dict[str, Cell]] = {}
    for at, row in enumerate(member):
        digest = int(digests[at]) % DIGESTS if train[at] + test[at] >= least else 0
        cell = Cell(train=train[at], test=test[at], labels=tuple(held[at]), digest=digest)
        found.setdefault(int(clients.codes[row]), {})[tasks.names[tasks.codes[row]]] = cell
    return found


def row_digests(records: Records, tickets: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Of values, not of their spelling. They notice an edit, and are no proof against a forger."""
    total = tickets + name_keys(records.role("label"), "label")
    for name, groups in records.categories.items():
        total += name_keys(groups, column_key(name))
    if records.texts is not None:
        total += name_keys(records.texts, "text")
    for values in () if records.targets is None else records.targets.T:
        total = total * np.uint64(3) + np.nan_to_num(values).view(np.uint64)
    if records.features:
        keys = np.array([address(0, column_key(name)) for name in records.numeric], np.uint64)
    else:
        keys = np.arange(math.prod(records.values.shape[1:]), dtype=np.uint64)
    weights = draw_lots(keys, 0, "digest") | np.uint64(1)
    if records.encoded:  # Their last bits depend on the machine.
        weights[[name in records.encoded for name in records.numeric]] = 0
    for rows, block in records.blocks():
        bits = block.view(np.uint64) + np.uint64(1)
        bits[np.isnan(block)] = 0
        bits ^= bits >> np.uint64(32)
        total[rows] += bits.reshape(len(rows), len(weights)) @ weights
    return draw_lots(total, 0, "digest")


def _moments(records: Records, rows: Indices) -> NDArray[np.float64]:
    """Each channel's count, mean and sum of squared deviations. They are merged block by block
    (Chan et al. 1979), which a large mean does not disturb."""
    count, mean, squares = np.zeros((3, records.values.shape[1]))
    for _, block in records.blocks(rows):
        absent = np.isnan(block)
        block[absent] = 0
        more = block.shape[0] * block.shape[2] - absent.sum((0, 2))
        centre = block.sum((0, 2)) / np.maximum(more, 1)
        block -= centre[:, None]
        block[absent] = 0
        share = more / np.maximum(count + more, 1)
        squares += (block * block).sum((0, 2)) + (centre - mean) ** 2 * count * share
        mean += (centre - mean) * share
        count += more
    return np.stack([count, mean, squares])
