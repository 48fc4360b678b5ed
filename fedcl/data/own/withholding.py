"""Turns a site's true summary into one that is ten rows or more from each earlier one, or equal."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.examples import Mask
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key
from fedcl.data.own.disclosures import BUCKETS, Disclosures, Figure, TaskRows, buckets, sketch
from fedcl.data.own.records import Records
from fedcl.data.own.splits import Splits, name_keys
from fedcl.data.own.summary import row_digests
from fedcl.data.own.terms import LEAST_ROWS, NO_ROWS, Agreement, Cell, Part, Summary

_OF_THE_FILE = {"files", "binary", "step"}
_log = logging.getLogger(__name__)


def withhold(
    true: Summary, records: Records, splits: Splits, terms: Agreement | None, told: Disclosures
) -> Summary:
    """The summary to send, which is entered in `told`. `terms` are those that the server sent.

    Names are no statistics, and one misspelled label can keep the sites from agreeing. So until
    they have agreed on a task, its names follow the file.
    """
    if told.tasks and terms is not None and terms.period != told.period:
        cause = "the server asks for other periods than this site has described its rows by"
        raise InputError(f"{cause}. Another run needs a state folder of its own.", "data.period")
    [(site, part)] = true.parts.items()
    keys = row_digests(records, np.zeros(len(records), np.uint64))
    cells = _cells(part.cells, records, keys, terms, told)
    facts = Figure(value=true.model_dump(mode="json", include=_OF_THE_FILE), used=sketch(keys))
    changes: dict[str, Any] = dict(told.tell("file", facts))
    # A run's scaling is fixed when it begins, so an extension needs no moments.
    moments = [[0, 0.0, 0.0]] * len(part.count)
    if terms is None and not told.unrecorded:
        training = ~splits.test & ~splits.validation
        moments = list(_moments(true, records, training, told))
        changes["categories"] = dict(_categories(true, records, told))
    count, mean, squares = (tuple(column[at] for column in moments) for at in range(3))
    changes["parts"] = {site: Part(cells=cells, count=count, mean=mean, squares=squares)}
    told.files |= {sha: name for name, sha in true.files.items()}
    told.features = true.features
    told.period = told.period if told.settled else true.period
    if changes["files"] != true.files:
        note = "Changes to fewer than %d rows are used here, and are not told to the server."
        _log.warning(note, LEAST_ROWS)
    return Summary.read(dict(true) | changes, "the site's record of what it has disclosed")


def adopt(sent: Summary, told: Disclosures) -> None:
    """Enter a summary that was sent before sites kept sketches. Only its counts are known."""
    [part] = sent.parts.values()
    for task, cell in part.cells.items():
        rows = [cell.train + cell.test]
        told.tell(f"train/{task}", Figure(value=cell.train, used=[cell.train], pool=rows))
        told.tell(f"test/{task}", Figure(value=cell.test, used=[cell.test], pool=rows))
        told.tell(f"labels/{task}", Figure(value=cell.labels, used=rows))
        told.tell(f"digest/{task}", Figure(value=cell.digest, used=rows))
    rows = [sum(cell.train + cell.test for cell in part.cells.values())]
    told.tell("file", Figure(value=sent.model_dump(mode="json", include=_OF_THE_FILE), used=rows))
    for name, *moments in zip(_names(sent), part.count, part.mean, part.squares, strict=True):
        told.tell(name, Figure(value=moments, used=moments[:1]))
    told.tasks = {
        task: TaskRows(train=cell.train, digest=cell.digest, told=cell.train)
        for task, cell in part.cells.items()
    }
    told.files |= {sha: name for name, sha in sent.files.items()}
    told.features = sent.features
    told.period = sent.period


def _cells(
    true: dict[str, Cell],
    records: Records,
    keys: NDArray[np.uint64],
    terms: Agreement | None,
    told: Disclosures,
) -> dict[str, Cell]:
    tasks = records.role("task")
    shares = Shares.of(np.arange(len(records)), tasks.codes, len(tasks.names))
    rows_of = {task: shares[code] for code, task in enumerate(tasks.names)}
    labels = name_keys(records.role("label"), "label")
    cells = {}
    described = {}
    for task in _tasks_to_tell(true, terms, told):
        cell = true.get(task, NO_ROWS)
        rows = rows_of.get(task, np.empty(0, np.int64))
        pool = [len(rows)]
        if task not in told.settled:
            told.figures.pop(f"labels/{task}", None)
        cells[task] = Cell(
            train=told.tell(
                f"train/{task}", Figure(value=cell.train, used=[cell.train], pool=pool)
            ),
            test=told.tell(f"test/{task}", Figure(value=cell.test, used=[cell.test], pool=pool)),
            labels=told.tell(
                f"labels/{task}", Figure(value=cell.labels, used=sketch(labels[rows]))
            ),
            digest=told.tell(f"digest/{task}", Figure(value=cell.digest, used=sketch(keys[rows]))),
        )
        described[task] = TaskRows(train=cell.train, digest=cell.digest, told=cells[task].train)
    told.tasks = described
    return cells


def _tasks_to_tell(true: dict[str, Cell], terms: Agreement | None, told: Disclosures) -> list[str]:
    """New tasks wait until they have ten rows together. A small task that is erased stays."""
    new = [task for task in true if f"train/{task}" not in told.figures]
    tasks = list(true)
    rows = sum(true[task].train + true[task].test for task in new)
    if 0 < rows < LEAST_ROWS and len(new) < len(true):
        note = "The rows of task %s wait until there are %d new ones, which hide each other."
        _log.warning(note, new[0], LEAST_ROWS)
        tasks = [task for task in true if task not in new]
    agreed = told.settled if terms is None else [task.name for task in terms.tasks]
    return tasks + [
        task
        for task, before in told.tasks.items()
        if task not in true and task in agreed and before.told < LEAST_ROWS
    ]


def _names(summary: Summary) -> list[str]:
    """What the moments of each column and target are remembered as."""
    columns = map(str, range(summary.channels)) if summary.shape else summary.numeric
    targets = (f"target/{column_key(name)}" for name in summary.targets)
    return [*(f"column/{column_key(name)}" for name in columns), *targets]


def _moments(true: Summary, records: Records, training: Mask, told: Disclosures) -> Iterator[Any]:
    """Column by column, since ten new rows may bring only one value of a column."""
    [part] = true.parts.values()
    sketches = [_column_sketches(records, training)]
    if records.targets is not None:
        targets = replace(records, values=records.targets, encoded=frozenset())
        sketches.append(_column_sketches(targets, training))
    for at, (name, sides) in enumerate(zip(_names(true), np.concatenate(sketches), strict=True)):
        value = [part.count[at], part.mean[at], part.squares[at]]
        if part.count[at] or name in told.figures:
            now = Figure(value=value, used=sides[1].tolist(), pool=sides.sum(0).tolist())
            value = told.tell(name, now)
        yield value


def _column_sketches(records: Records, training: Mask) -> NDArray[np.int64]:
    """[columns, held out or training, buckets], of the values that are not missing."""
    columns = records.values.shape[1]
    counts = np.zeros((columns, 2, BUCKETS), np.int64)
    texts = name_keys(records.texts, "text") if records.texts and records.encoded else None
    for rows, block in records.blocks():
        bits = block.view(np.uint64)
        keys = (bits ^ (bits >> np.uint64(32))).sum(2)
        if texts is not None:  # The last bits of an encoder's features depend on the machine.
            keys[:, [name in records.encoded for name in records.numeric]] = texts[rows, None]
        row, column = np.nonzero(~np.isnan(block).all(2))
        np.add.at(counts, (column, training[rows[row]].astype(int), buckets(keys)[row, column]), 1)
    return counts


def _categories(true: Summary, records: Records, told: Disclosures) -> Iterator[tuple[str, Any]]:
    for name, values in true.categories.items():
        figure = f"categories/{column_key(name)}"
        if not told.settled:
            told.figures.pop(figure, None)
        rows = sketch(name_keys(records.categories[name], "category"))
        yield name, told.tell(figure, Figure(value=values, used=rows))
