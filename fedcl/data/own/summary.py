"""What can be said of a user's rows without showing one."""

import math

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import address
from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key
from fedcl.data.own.agreement import DIGESTS
from fedcl.data.own.records import Records
from fedcl.data.own.splits import Splits, name_keys
from fedcl.data.own.terms import Cell, Part, Summary


def summarise(records: Records, splits: Splits) -> Summary:
    """Counts each client's rows and labels by task, and measures its training rows' moments."""
    clients = records.role("client")
    train = np.flatnonzero(~splits.test & ~splits.validation)
    shares = Shares.of(train, clients.codes[train], len(clients.names))
    parts = {}
    for client, cells in _cells(records, splits).items():
        count, mean, squares = _moments(records, shares[client])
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
    )


def _cells(records: Records, splits: Splits) -> dict[int, dict[str, Cell]]:
    clients, tasks, labels = records.role("client"), records.role("task"), records.role("label")
    cells, count = splits.cells, int(splits.cells.max()) + 1
    test = np.bincount(cells[splits.test], minlength=count).tolist()
    train = np.bincount(cells[~splits.test], minlength=count).tolist()
    digests, member = np.zeros(count, dtype=np.uint64), np.empty(count, dtype=np.int64)
    np.add.at(digests, cells, _row_digests(records, splits))
    member[cells] = np.arange(len(cells))
    held: list[list[str]] = [[] for _ in range(count)]
    if "label" in records.roles:
        for pair in np.unique(cells * len(labels.names) + labels.codes).tolist():
            held[pair // len(labels.names)].append(labels.names[pair % len(labels.names)])
    found: dict[int, dict[str, Cell]] = {}
    for at, row in enumerate(member):
        digest = int(digests[at]) % DIGESTS
        cell = Cell(train=train[at], test=test[at], labels=tuple(held[at]), digest=digest)
        found.setdefault(int(clients.codes[row]), {})[tasks.names[tasks.codes[row]]] = cell
    return found


def _row_digests(records: Records, splits: Splits) -> NDArray[np.uint64]:
    """Of values, not of their spelling. They notice an edit, and are no proof against a forger."""
    total = splits.tickets + name_keys(records.role("label"), "label")
    for name, groups in records.categories.items():
        total += name_keys(groups, column_key(name))
    if records.features:
        keys = np.array([address(0, column_key(name)) for name in records.numeric], np.uint64)
    else:
        keys = np.arange(math.prod(records.values.shape[1:]), dtype=np.uint64)
    weights = draw_lots(keys, 0, "digest") | np.uint64(1)
    for rows, block in records.blocks():
        bits = block.view(np.uint64) + np.uint64(1)
        bits[np.isnan(block)] = 0
        bits ^= bits >> np.uint64(32)
        total[rows] += bits.reshape(len(rows), len(weights)) @ weights
    return draw_lots(total, 0, "digest")


def _moments(
    records: Records, rows: Indices
) -> tuple[tuple[int, ...], tuple[float, ...], tuple[float, ...]]:
    """Merged block by block (Chan et al. 1979), which a large mean does not disturb."""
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
    return tuple(map(int, count)), tuple(mean.tolist()), tuple(squares.tolist())
