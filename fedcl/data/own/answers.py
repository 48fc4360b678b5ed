"""What is to be predicted of each row, where that is neither one label nor plain numbers."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.data.examples import Mask
from fedcl.data.own.groups import distinct_values
from fedcl.data.own.numbers import NOT_AVAILABLE
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table
from fedcl.data.record import TargetKind

_FLAGS = dict.fromkeys(("0", "0.0", "0,0", "false", "no", "n"), 0.0)
_FLAGS |= dict.fromkeys(("1", "1.0", "1,0", "true", "yes", "y"), 1.0)
_FLAGS |= dict.fromkeys(NOT_AVAILABLE, np.nan)
NO_FLAG = "is neither 0 nor 1. Write 0 and 1, false and true, or no and yes"


@dataclass(frozen=True)
class Answers:
    """A table whose answers are ready to be read, and the options that name them."""

    table: Table
    options: FileOptions
    kind: TargetKind
    arrays: str | None = None
    """The column of masks or other arrays, which stay whole."""


def settle_answers(
    table: Table, label: str | None, options: FileOptions, agreed: TargetKind | None
) -> Answers:
    """Work out what the answers are, from the options and from the shapes of any arrays.

    An array with a line of numbers in each row becomes so many columns. `label` is the one label's
    column, if there is one.
    """
    named = [table.need(name, options.answers_key) for name in options.answers]
    if label and table.holds_arrays(label):
        if table.arrays(label).ndim > 2:
            return Answers(table, options, "masks", label)
        if agreed == "labels" or not _is_one_hot(table.arrays(label)).all():
            named = [label]
            options = options.model_copy(update={"label": (label,)})
    if options.target and len(named) == 1 and table.holds_arrays(named[0]):
        arrays = table.arrays(named[0])
        if arrays.ndim > 2 or arrays.dtype.kind != "f":
            return Answers(table, options, "tensor", named[0])
    if not options.event and any(map(table.holds_arrays, named)):
        table, names = _as_columns(table, named)
        options = options.model_copy(update={"target" if options.target else "label": names})
    for name in options.flags:
        name = table.need(name, options.answers_key)
        values, unread = read_flags(table, name, options)
        for row in np.flatnonzero(unread)[:1]:
            cell = str(table.columns[name][row])
            raise table.fault(row, name, f"{cell!r:.60} {NO_FLAG}.", options.answers_key)
        table = replace(table, columns=table.columns | {name: pa.chunked_array([values])})
    return Answers(table, options, options.target_kind)


def read_flags(table: Table, name: str, options: FileOptions) -> tuple[NDArray[np.float64], Mask]:
    """A column's values as 0 and 1, with NaN for a missing one, and the cells that are neither."""
    found = distinct_values(table.flat(name, options.answers_key), options)
    by_name = [_FLAGS.get(text.lower(), np.inf) for text in found.names]
    values = np.array([*by_name, np.nan])[found.codes]
    return np.where(np.isinf(values), np.nan, values), np.isinf(values)


def check_durations(table: Table, name: str, durations: NDArray[np.float64]) -> None:
    """Raise InputError at the first that is negative."""
    for row in np.flatnonzero(durations < 0)[:1]:
        cause = f"the duration {durations[row]:g} is negative. Mend it, or remove the row."
        raise table.fault(row, name, cause, "data.duration")


def read_arrays(table: Table, name: str) -> NDArray[Any]:
    """Each row's array to predict, as whole numbers or as floats."""
    arrays = table.arrays(name)
    for row in np.flatnonzero(~np.isfinite(arrays).reshape(len(arrays), -1).all(1))[:1]:
        raise table.fault(row, name, "its array holds NaN or infinity", "data.target")
    return arrays.astype(np.float64 if arrays.dtype.kind == "f" else np.int64)


def with_one_hot_as_classes(table: Table, but: str | None = None, by_row: bool = False) -> Table:
    """The table with the place of its 1 for each one-hot array.

    `by_row` takes an array that is not one-hot as missing. Otherwise one leaves its column alone.
    """
    classes = {}
    for name in filter(table.holds_arrays, table.columns.keys() - {but}):
        if (arrays := table.arrays(name)).ndim == 2:
            is_one_hot = _is_one_hot(arrays)
            if by_row or is_one_hot.all():
                classes[name] = pa.chunked_array([pa.array(arrays.argmax(1), mask=~is_one_hot)])
    return replace(table, columns=table.columns | classes)


def _is_one_hot(arrays: NDArray[Any]) -> Mask:
    is_one_hot: Mask = np.isin(arrays, (0, 1)).all(1) & (arrays.sum(1) == 1)
    return is_one_hot


def _as_columns(table: Table, names: list[str]) -> tuple[Table, tuple[str, ...]]:
    """The table with columns `y[0]`, `y[1]` and so on for an array `y`, and the new `names`."""
    columns: dict[str, pa.ChunkedArray] = {}
    for name in names:
        if table.holds_arrays(name):
            values = table.arrays(name).reshape(table.rows, -1).T.astype(np.float64)
            columns |= {f"{name}[{n}]": pa.chunked_array([each]) for n, each in enumerate(values)}
        else:
            columns[name] = table.columns[name]
    others = {name: column for name, column in table.columns.items() if name not in names}
    return replace(table, columns=others | columns), tuple(columns)
