"""Turns a site's true summary into one that is ten rows or more from each earlier one, or equal."""

import logging
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key, in_sequence
from fedcl.data.own.disclosures import BUCKETS, Disclosures, Figure, TaskRows, buckets, sketch
from fedcl.data.own.groups import recode
from fedcl.data.own.readiness import real_periods
from fedcl.data.own.records import Records
from fedcl.data.own.splits import Splits, name_keys
from fedcl.data.own.summary import row_digests
from fedcl.data.own.terms import LEAST_ROWS, NO_ROWS, Agreement, Cell, Moments, Part, Summary

_OF_THE_FILE = {"files", "binary", "step", "closed"}
_log = logging.getLogger(__name__)


def withhold(
    true: Summary,
    records: Records,
    splits: Splits,
    late: Mask,
    terms: Agreement | None,
    *,
    told: Disclosures,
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
    described = recode(records.role("task"), list(cells)) >= 0
    of_the_file = true.model_dump(mode="json", include=_OF_THE_FILE)
    facts = Figure(value=of_the_file, used=sketch(keys[described]))
    changes: dict[str, Any] = dict(told.tell("file", facts))
    # What a run has scaled stays so, and an extension needs only the other columns' moments.
    wanted = _names(true) if terms is None else [_of_column(name) for name in terms.unscaled]
    training = ~splits.test & ~splits.validation
    first, *varied = (
        _moments(stage, true, records, training, () if told.unrecorded else wanted, told=told)
        for stage in part.stages
    )
    late_labels = ()
    if part.late_labels:
        rows = sketch(name_keys(records.role("label"), "label")[late])
        late_labels = told.tell("late labels", Figure(value=part.late_labels, used=rows))
    changes["parts"] = {
        site: Part(
            **dict(first),
            cells=cells,
            varied=next((stage for stage in varied if any(stage.count)), None),
            late_labels=late_labels,
        )
    }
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
    for stage in part.stages:
        figures = zip(_names(sent), stage.count, stage.mean, stage.squares, strict=True)
        for name, *moments in figures:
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
    labels = name_keys(records.role("label"), "label") + records.array_digests()
    categories = np.zeros(len(records), np.uint64)
    for name, groups in records.categories.items():
        categories += name_keys(groups, column_key(name))
    cells = {}
    described = {}
    for task in _tasks_to_tell(true, terms, told, records.period is not None):
        cell = true.get(task, NO_ROWS)
        rows = rows_of.get(task, np.empty(0, np.int64))
        pool = [len(rows)]
        if task not in told.settled:
            told.figures.pop(f"labels/{task}", None)
            told.figures.pop(f"new categories/{task}", None)
        new_categories = {}
        # A run that began under earlier defaults keeps its categories.
        if records.categories and (terms is None or terms.defaults > 2):
            figure = Figure(value=cell.categories, used=sketch(categories[rows]))
            new_categories = told.tell(f"new categories/{task}", figure)
        cells[task] = Cell(
            train=told.tell(
                f"train/{task}", Figure(value=cell.train, used=[cell.train], pool=pool)
            ),
            test=told.tell(f"test/{task}", Figure(value=cell.test, used=[cell.test], pool=pool)),
            labels=told.tell(
                f"labels/{task}", Figure(value=cell.labels, used=sketch(labels[rows]))
            ),
            digest=told.tell(f"digest/{task}", Figure(value=cell.digest, used=sketch(keys[rows]))),
            categories=new_categories,
        )
        described[task] = TaskRows(train=cell.train, digest=cell.digest, told=cells[task].train)
    told.tasks = described
    return cells


def _tasks_to_tell(
    true: dict[str, Cell], terms: Agreement | None, told: Disclosures, dated: bool
) -> list[str]:
    """New tasks wait until they have ten rows together. A small task that is erased stays.

    A sliver after the site's last real period could open nothing, and so is not spoken of.
    """
    agreed = told.settled if terms is None else [task.name for task in terms.tasks]
    real = real_periods({period: cell.train for period, cell in true.items()})
    last = max(map(in_sequence, real or true))
    true = {
        period: cell
        for period, cell in true.items()
        if in_sequence(period) <= last or period in agreed or not dated
    }
    new = [task for task in true if f"train/{task}" not in told.figures]
    tasks = list(true)
    rows = sum(true[task].train + true[task].test for task in new)
    if 0 < rows < LEAST_ROWS and len(new) < len(true):
        note = "The rows of task %s wait until there are %d new ones, which hide each other."
        _log.warning(note, new[0], LEAST_ROWS)
        tasks = [task for task in true if task not in new]
    return tasks + [
        task
        for task, before in told.tasks.items()
        if task not in true and task in agreed and before.told < LEAST_ROWS
    ]


def _names(summary: Summary) -> list[str]:
    """What the moments of each column and target are remembered as."""
    columns = map(str, range(summary.channels)) if summary.shape else summary.numeric
    targets = (f"target/{column_key(name)}" for name in summary.targets)
    return [*map(_of_column, columns), *targets]


def _of_column(name: str) -> str:
    return f"column/{column_key(name)}"


def _moments(
    stage: Moments,
    true: Summary,
    records: Records,
    training: Mask,
    wanted: Collection[str],
    *,
    told: Disclosures,
) -> Moments:
    """Column by column, since ten new rows may bring only one value of a column."""
    names = _names(true)
    values = [[0, 0.0, 0.0]] * len(names)
    sketches = _sketches(stage, records, training) if wanted else ()
    for at, sides in enumerate(sketches):
        # A first figure that has fallen below ten values may still have to be repeated.
        repeats = isinstance(stage, Part) and names[at] in told.figures
        if names[at] in wanted and (stage.count[at] or repeats):
            value = [stage.count[at], stage.mean[at], stage.squares[at]]
            now = Figure(value=value, used=sides[1].tolist(), pool=sides.sum(0).tolist())
            values[at] = told.tell(names[at], now)
    count, mean, squares = (tuple(value[at] for value in values) for at in range(3))
    until = tuple(last if rows else "" for last, rows in zip(stage.until, count, strict=True))
    return Moments(count=count, mean=mean, squares=squares, until=until)


def _sketches(stage: Moments, records: Records, training: Mask) -> NDArray[np.int64]:
    """For each column and target, the sketches of the values up to its last period."""
    periods = sorted(records.role("task").names, key=in_sequence)
    ranks = recode(records.role("task"), periods)
    limits = np.array([periods.index(last) if last else len(periods) for last in stage.until])
    channels = records.values.shape[1]
    sketches = [_column_sketches(records, training, ranks, limits[:channels])]
    if records.targets is not None:
        targets = replace(records, values=records.targets, encoded=frozenset())
        sketches.append(_column_sketches(targets, training, ranks, limits[channels:]))
    return np.concatenate(sketches)


def _column_sketches(
    records: Records, training: Mask, ranks: Indices, limits: Indices
) -> NDArray[np.int64]:
    """[columns, held out or training, buckets], of the values that are not missing, in the rows
    whose rank is within the column's limit."""
    counts = np.zeros((len(limits), 2, BUCKETS), np.int64)
    texts = name_keys(records.texts, "text") if records.texts and records.encoded else None
    for rows, block in records.blocks(np.flatnonzero(ranks <= limits.max(initial=-1))):
        bits = block.view(np.uint64)
        keys = (bits ^ (bits >> np.uint64(32))).sum(2)
        if texts is not None:  # The last bits of an encoder's features depend on the machine.
            keys[:, [name in records.encoded for name in records.numeric]] = texts[rows, None]
        row, column = np.nonzero(~np.isnan(block).all(2) & (ranks[rows, None] <= limits))
        np.add.at(counts, (column, training[rows[row]].astype(int), buckets(keys)[row, column]), 1)
    return counts
