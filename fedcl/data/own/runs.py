"""Finds rows that come in runs, as those of a recording do, though they have no time.

A model can tell such a row by its neighbours in the file, which share its answer. So a split at
random would score the model's memory. A table that was merely sorted is no such case.
"""

import math

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.examples import Mask
from fedcl.data.holdings import Shares
from fedcl.data.own.records import Records

_LEAST_ROWS = 20
_NEAR = 0.7
"""Neighbours are alike if they are at most this share as far apart as other rows."""
_STANDARD_ERRORS = 4
_RECURRENCES = 3
_TURNS = 0.1
_PAIRS = (64, 2000)
"""The fewest and the most pairs of rows that are compared."""
_MOST_VALUES = 1 << 20


def cells_in_runs(records: Records, cells: Indices, rows: Indices) -> Mask:
    """By cell, whether its `rows` come in runs. Each cell is judged by its own rows alone."""
    found = np.zeros(int(cells.max()) + 1, np.bool_)
    answers = records.targets
    if answers is None:
        answers = records.role("label").codes[:, None].astype(np.float64)
    shares = Shares.of(rows, cells[rows], len(found))
    for cell in np.flatnonzero(shares.sizes >= _LEAST_ROWS).tolist():
        its_rows = shares[cell]
        found[cell] = any(_in_runs(records, its_rows, answer) for answer in answers[its_rows].T)
    return found


def run_numbers(cells: Indices, labels: Indices) -> NDArray[np.float64]:
    """For each row, a number that rises wherever the label changes within its cell."""
    order = np.argsort(cells, kind="stable")
    numbers = np.empty(len(cells))
    numbers[order] = np.cumsum(np.diff(labels[order], prepend=0) != 0)
    return numbers


def _in_runs(records: Records, rows: Indices, answers: NDArray[np.float64]) -> bool:
    """Whether neighbours share their answer, and have nearer inputs than that alone explains."""
    lots = draw_lots(np.arange(len(rows)), 0, "runs")
    is_label = records.targets is None
    changes = _changes(answers, is_label)
    by_chance = _changes(answers[np.argsort(lots)], is_label)
    if changes >= _NEAR * by_chance:
        return False
    pairs = np.clip(_MOST_VALUES // max(math.prod(records.values.shape[1:]), 1), *_PAIRS)
    places = np.unique(np.linspace(0, len(rows) - 2, pairs).astype(np.int64))
    in_file, steps = _distances(records, rows, places)
    otherwise, _ = _distances(records, rows[np.lexsort((lots, answers))], places)
    error = np.sqrt((otherwise.var(0) + in_file.var(0)) / len(places))
    alike = in_file.mean(0) < _NEAR * otherwise.mean(0)
    alike &= otherwise.mean(0) - in_file.mean(0) > _STANDARD_ERRORS * error
    # No sorting brings a label back in many long runs.
    if is_label and _RECURRENCES * len(np.unique(answers)) <= changes < by_chance / 10:
        return bool(alike.any())
    # A column that hardly ever turns is what the table was sorted by.
    rises = (steps > 0).sum(0)
    falls = (steps < 0).sum(0)
    return bool((alike & (np.minimum(rises, falls) > _TURNS * (rises + falls))).any())


def _changes(answers: NDArray[np.float64], is_label: bool) -> float:
    steps = np.diff(answers)
    return float(np.count_nonzero(steps) if is_label else np.nansum(abs(steps)))


def _distances(
    records: Records, rows: Indices, places: Indices
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """By place and column or channel, how far the next row is, and by how much it is greater."""
    before, after = (
        np.concatenate([block for _, block in records.blocks(rows[places + shift])])
        for shift in (0, 1)
    )
    changes = np.nan_to_num(after - before)
    distances = [abs(changes).mean(2)]
    steps = [changes.mean(2)]
    for categories in records.categories.values():
        step = (categories.codes[rows[places + 1]] - categories.codes[rows[places]])[:, None]
        distances.append(step != 0)
        steps.append(step)
    return np.hstack(distances), np.hstack(steps)
