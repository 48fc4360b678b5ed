"""A table's input columns: which hold numbers, which hold categories, and which are no use."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.data.examples import Grouping
from fedcl.data.naming import column_key, in_sequence
from fedcl.data.own import leaks, numbers
from fedcl.data.own.dates import is_date
from fedcl.data.own.groups import read_names
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table, as_text
from fedcl.data.own.terms import MOST_CATEGORIES, Agreement

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Features:
    """The input columns of a table, read as numbers or as categories."""

    names: tuple[str, ...]
    values: NDArray[np.float64]
    """[rows, numeric columns], NaN where one is missing."""
    categories: dict[str, Grouping]
    targets: NDArray[np.float64] | None
    left_out: tuple[str, ...]


def read_features(
    table: Table,
    taken: Collection[str],
    options: FileOptions,
    like: Agreement | None,
    *,
    targets: Sequence[str] = (),
    labels: Grouping | None = None,
    private: bool = False,
) -> Features:
    """Reads a table's input columns as numbers or categories.

    `taken` are the columns that have another role, and `like` fixes the columns and their kinds.
    The columns `targets` are read as numbers too. At a `private` site a column of text is used only
    if `categorical` lists it.
    """
    chosen = _choose(table, taken, options, like)
    forced = {table.need(name, "data.categorical") for name in options.categorical if not like}
    forced |= {table.find(name) or name for name in (like.categories if like else ())}
    flat = {name: table.flat(name, "data.ignore") for name in [*chosen, *targets]}
    text = {name: as_text(c) for name, c in flat.items() if not numbers.is_numeric(c)}
    table = replace(table, columns=table.columns | text)
    markers = options.missing_values or ()
    numeric: dict[str, numbers.Numerals | None] = {}
    categories = {}
    for name in flat:
        if name in forced and name not in targets:
            categories[name] = read_names(table, name, options)
        elif name not in text:
            numeric[name] = None
        elif found := numbers.recognise(table, name, markers, sure=bool(like or name in targets)):
            numeric[name] = found
        elif use := _other_use(text[name], private):
            if options.features is not None:
                cause = f"it holds {use}. Leave it out, or list it in data.categorical."
                raise table.fault(0, name, cause, "data.features")
            note = "%s: column '%s' holds %s, so it is left out. %s would keep it."
            key = "data.text or data.categorical" if use.endswith("texts") else "data.categorical"
            _log.warning(note, table.origin, name, use, key)
        else:
            categories[name] = read_names(table, name, options)
    for name, groups in categories.items():
        if like is None and len(groups.names) > MOST_CATEGORIES:
            cause = f"it has {len(groups.names):,} categories, and may have {MOST_CATEGORIES:,}"
            raise table.fault(0, name, cause, "data.categorical")

    shown = {found.mark for found in numeric.values() if found and found.mark}
    columns = {}
    for name, found in numeric.items():
        if found:
            column = numbers.evaluate(table, name, found, options.decimal, shown)
        else:
            column = numbers.as_floats(table.columns[name])
        columns[name] = (
            np.where(numbers.marked(column, markers), np.nan, column) if markers else column
        )
    answers = [columns[name] for name in targets]
    names = [name for name in chosen if name in numeric or name in categories]
    left_out = []
    for name in names if like is None and options.features is None else ():
        if options.is_text_feature(name):
            continue
        values = columns[name] if name in columns else categories[name].codes
        # A lone input may well rise from row to row, or with the target.
        alone = len(names) == 1 and not leaks.is_id(name)
        now = [] if options.horizon or alone else answers
        if leak := _leak(name, values, alone or name in forced or name in targets, labels, now):
            note = "%s: column '%s' %s, so it is left out. data.features would keep it."
            _log.warning(note, table.origin, name, leak)
            left_out.append(name)
    names = [name for name in names if name not in left_out]
    return Features(
        tuple(names),
        _side_by_side([columns[name] for name in names if name in columns], table.rows),
        {name: groups for name, groups in categories.items() if name in names},
        np.stack(answers, 1) if answers else None,
        tuple(left_out),
    )


def _leak(
    name: str,
    values: NDArray[Any],
    wanted: bool,
    labels: Grouping | None,
    targets: list[NDArray[np.float64]],
) -> str | None:
    """How a column would flatter the score. One that the user `wanted` may be named as an id."""
    number = values.dtype.kind == "f"
    if not wanted and leaks.is_id(name):
        return "is named as an id"
    if not wanted and number and leaks.counts_rows(values):
        return "numbers the rows"
    if labels is not None and leaks.recodes_label(values, labels.codes):
        return "is the label in another spelling"
    if number and any(leaks.recodes_target(values, target) for target in targets):
        return "is a target on another scale"
    return None


def _choose(
    table: Table, taken: Collection[str], options: FileOptions, like: Agreement | None
) -> list[str]:
    if like is not None:
        return [table.need(name, "data.path") for name in like.features]
    ignored = {table.need(name, "data.ignore") for name in options.ignore}
    if options.features is not None:
        named = dict.fromkeys(table.need(name, "data.features") for name in options.features)
        return [name for name in named if name not in ignored]
    # By name, so that the order of a file's columns does not matter.
    rest = (name for name in table.columns if name not in ignored and name not in taken)
    return sorted(rest, key=lambda name: in_sequence(column_key(name)))


def _other_use(column: pa.ChunkedArray, private: bool) -> str | None:
    """What a column of text holds, if it is not categories."""
    distinct = column.unique()
    sample = [text for text in distinct[:20].to_pylist() if text.strip()]
    if sample and all(is_date(text.strip()) for text in sample):
        return "dates"
    if len(distinct) > min(MOST_CATEGORIES, max(30, len(column) // 2)):
        return f"{len(distinct):,} different texts"
    return "text that would be disclosed to the other sites" if private else None


def _side_by_side(columns: list[NDArray[np.float64]], rows: int) -> NDArray[np.float64]:
    values = np.empty((rows, len(columns)))
    step = 4096
    # In blocks that fit the cache, which is several times faster than column by column.
    for start in range(0, rows if columns else 0, step):
        np.stack([c[start : start + step] for c in columns], 1, out=values[start : start + step])
    return values
