"""From a user's rows to model inputs and targets, under an agreement."""

import logging
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.core.machine import memory_bytes
from fedcl.data.catalog import Indices
from fedcl.data.examples import Examples, Grouping, Mask, Targets
from fedcl.data.naming import column_key
from fedcl.data.own.groups import recode
from fedcl.data.own.options import FileOptions
from fedcl.data.own.records import Records, Values
from fedcl.data.own.series import Series
from fedcl.data.own.splits import Splits
from fedcl.data.own.terms import Agreement
from fedcl.data.scaling import Scaling
from fedcl.data.windows import Windows

_log = logging.getLogger(__name__)


def to_examples(
    records: Records, splits: Splits, agreed: Agreement, options: FileOptions
) -> Examples:
    """Encodes the records with the agreed columns, labels, clients and tasks."""
    groupings = {}
    if "client" in records.roles:
        names = tuple(map(str, agreed.clients))
        groupings["client"] = Grouping(recode(records.roles["client"], names), names)
    if "task" in records.roles:
        names = tuple(task.name for task in agreed.tasks)
        classes, known = zip(*((task.labels, task.known) for task in agreed.tasks), strict=True)
        groupings["task"] = Grouping(recode(records.roles["task"], names), names, classes, known)
    inputs: Values | Windows = to_inputs(records, agreed)
    rows: Indices | slice = slice(None)
    if options.length:
        inputs, rows = _windows(records, np.asarray(inputs), splits, options)
        groupings = {
            role: replace(grouping, codes=grouping.codes[rows])
            for role, grouping in groupings.items()
        }
    labels = recode(records.role("label"), agreed.labels or ("",))[rows]
    targets = None
    if records.targets is not None:
        targets = Targets(
            agreed.targets,
            records.targets[rows],
            agreed.target_mean,
            agreed.target_std,
            options.horizon > 0,
        )
    _note_untrained(labels, splits.test[rows], agreed)
    return Examples(
        inputs=inputs,
        labels=labels,
        label_names=agreed.labels,
        targets=targets,
        is_test=splits.test[rows],
        files=agreed.files,
        full_scale=agreed.full_scale,
        binary=agreed.binary,
        columns=tuple(name for name, _ in _columns(agreed)),
        groupings=groupings,
        is_server=splits.server[rows] if options.server_fraction else None,
        is_validation=splits.validation[rows]
        if options.validation_fraction or records.given_validation is not None
        else None,
        scaling=_scaling(agreed, options.standardize),
        agreement=agreed.record(),
    )


def _windows(
    records: Records, values: NDArray[Any], splits: Splits, options: FileOptions
) -> tuple[Windows, Indices]:
    """Every window that lies within one side of the split, and the row of each one's answer."""
    series = Series.of(records)
    length = options.length or 1
    horizon = options.horizon
    sides = splits.cells, splits.test, splits.validation, splits.server
    ends = series.window_ends(length, horizon, *sides)
    if records.targets is not None:
        ends = ends[~np.isnan(records.targets.sum(1))[series.order[ends + horizon]]]
    rows = series.order[ends + horizon]
    for side, name in ((~splits.test, "training"), (splits.test, "test")):
        if side.any() and not side[rows].any():
            raise InputError(
                f"the {name} rows have no stretch of {length + horizon} rows without a gap in "
                "time. Shorten the window or the horizon, or make tasks longer.",
                "data.window",
            )
    return Windows(values, series.order, ends, length), rows


def _note_untrained(labels: Indices, test: Mask, agreed: Agreement) -> None:
    if "/" in "".join(agreed.files):  # Other sites may train on the label.
        return
    counts = (np.bincount(labels[side], minlength=len(agreed.labels)) for side in (~test, test))
    for name, trained, tested in zip(agreed.labels, *counts, strict=False):
        if tested and not trained:
            note = "The label '%s' is never trained on: it is only in the test rows (%d of them)."
            _log.warning(note, name, tested)


def to_inputs(records: Records, agreed: Agreement) -> Values:
    """Lays the records out as model inputs. Categories are one-hot, and an unknown one is zeros."""
    numeric = {column_key(name): at for at, name in enumerate(records.numeric)}
    if not agreed.categories and list(numeric) == [column_key(n) for n in agreed.features]:
        return records.values
    widths = [len(agreed.categories.get(name, "_")) for name in agreed.features]
    if (size := 8 * len(records) * sum(widths)) > memory_bytes() // 2:
        raise InputError(
            f"{len(records):,} rows of {sum(widths):,} inputs need {size / 1e9:,.1f} GB, over half "
            f"of the memory. '{agreed.features[widths.index(max(widths))]}' has the most values.",
            "data.ignore",
        )
    inputs = np.zeros((len(records), sum(widths)))
    starts = dict(zip(agreed.features, accumulate(widths, initial=0), strict=False))
    sources = [numeric[column_key(name)] for name in agreed.numeric]
    targets = [starts[name] for name in agreed.numeric]
    for rows, block in records.blocks():
        inputs[rows[0] : rows[-1] + 1, targets] = block[:, sources, 0]
    categories = {column_key(name): groups for name, groups in records.categories.items()}
    for name, values in agreed.categories.items():
        groups = categories[column_key(name)]
        codes = recode(groups, values)
        rows = np.flatnonzero(codes >= 0)
        inputs[rows, starts[name] + codes[rows]] = 1
        if len(unknown := np.flatnonzero((codes < 0) & (groups.codes >= 0))):
            note = "%s, column '%s': %r is no known category, so it counts as missing (%d rows)."
            value = groups.names[groups.codes[unknown[0]]]
            _log.warning(note, records.place(unknown[0]), name, value, len(unknown))
    return inputs


def _columns(agreed: Agreement) -> list[tuple[str, int | None]]:
    """Each input's name, and its place among the number columns."""
    places = {name: at for at, name in enumerate(agreed.numeric)}
    columns: list[tuple[str, int | None]] = []
    for name in agreed.features:
        if name in places:
            columns.append((name, places[name]))
        else:
            columns += [(f"{name}={value}", None) for value in agreed.categories[name]]
    return columns


def _scaling(agreed: Agreement, standardize: bool) -> Scaling:
    places = range(agreed.channels) if agreed.shape else [at for _, at in _columns(agreed)]
    scale = agreed.full_scale
    mean = tuple(0.0 if at is None else agreed.mean[at] / scale for at in places)
    std = tuple(1.0 if at is None else agreed.std[at] / scale for at in places)
    fill = mean if scale == 1 else None  # Pixels are never missing.
    return Scaling(scale, mean, std, fill) if standardize else Scaling(scale, fill=fill)
