"""Columns of names: labels, clients, tasks and categories."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.examples import Grouping
from fedcl.data.naming import fold, in_order, tidy
from fedcl.data.orders import MOST_TASKS
from fedcl.data.own import dates
from fedcl.data.own.numbers import NOT_AVAILABLE
from fedcl.data.own.options import FileOptions, Period
from fedcl.data.own.tables import Table, as_text

MOST_LABELS = 50_000
_LONGER: dict[Period | None, Period] = {"day": "month", "month": "year"}
_LEAST_ROWS_TO_SPLIT = 3
_BOOLEANS = ("True", "TRUE", "False", "FALSE")
_log = logging.getLogger(__name__)


def read_names(table: Table, name: str, options: FileOptions) -> Grouping:
    """Groups the rows by the values of a column. A missing value has the code -1."""
    groups = distinct_values(table.columns[name], options)
    if options.match_case is False:
        return renamed(groups, [fold(text) for text in groups.names])
    if options.match_case is None and (pair := lookalikes(groups.names)):
        rows = [groups.codes == groups.names.index(text) for text in pair]
        rare = int(rows[1].sum() < rows[0].sum())
        cause = (
            f"'{pair[rare]}' is also spelled '{pair[1 - rare]}'. Set data.match_case to false if "
            "they are one value, or to true if they are two."
        )
        raise table.fault(int(rows[rare].argmax()), name, cause, "data.match_case")
    return groups


def read_labels(table: Table, name: str, options: FileOptions) -> Grouping:
    """Groups the rows by label, and refuses a column whose values cannot be classes."""
    labels = read_names(table, name, options)
    count = len(labels.names)
    fractions = sum("." in text and not in_order(text)[0] for text in labels.names)
    if count > MOST_LABELS or fractions > 20:
        cause = f"it has {count:,} different values, and a label must name a class."
        cause += " For a number, use data.target."
        raise table.fault(0, name, cause, "data.label")
    for code, text in enumerate(labels.names if options.missing_values is None else ()):
        if text.lower() in NOT_AVAILABLE:
            cause = (
                f"'{text}' may be a class or a missing label. Set data.missing_values to [] if it "
                f'is a class, or to ["{text}"] with data.missing: drop.'
            )
            raise table.fault(first_row(labels, code), name, cause, "data.missing_values")
    return labels


def read_tasks(
    table: Table,
    name: str,
    options: FileOptions,
    period: Period | None,
    days: Grouping | None,
    *,
    clients: Grouping | None = None,
) -> tuple[Grouping, Period | None]:
    """Groups the rows by task. For dates it also returns the period that a task lasts.

    `days` are the rows' days, where these were worked out from times and are not in the column.
    """
    if options.period == "none":
        return read_names(table, name, options), None
    form = None if days else options.date_format
    values = days or distinct_values(
        pc.replace_substring_regex(as_text(table.columns[name]), dates.TIME_OF_DAY, ""), options
    )
    if not values.names:
        return values, None
    try:
        names, used = dates.to_periods(values.names, form, period)
    except dates.DateError as error:
        raise table.fault(first_row(values, error.at), name, str(error), error.key) from None
    if used is None:
        values = read_names(table, name, options)
        names = dates.to_periods(values.names, None, None)[0]
    tasks = renamed(values, names)
    while used in _LONGER and not (period or options.test_path) and _too_short(tasks, clients):
        names, used = dates.to_periods(values.names, form, _LONGER[used])
        tasks = renamed(values, names)
    if len(tasks.names) > MOST_TASKS:
        cause = f"it gives {len(tasks.names):,} tasks, and there can be {MOST_TASKS:,}"
        raise table.fault(0, name, cause, "data.period" if used else "data.task")
    if used and period is None and len(tasks.names) < len(values.names):
        _log.warning("%s: each %s is a task. data.period changes that.", table.origin, used)
    return tasks, used


def _too_short(tasks: Grouping, clients: Grouping | None) -> bool:
    """Whether most rows are in periods of which their client has too few to hold one out."""
    cells = tasks.codes if clients is None else clients.codes * (len(tasks.names) + 1) + tasks.codes
    sizes = np.unique(cells, return_counts=True)[1]
    return bool(sizes[sizes < _LEAST_ROWS_TO_SPLIT].sum() > len(cells) / 2)


def lookalikes(names: Iterable[str]) -> tuple[str, str] | None:
    """Finds two names that differ only in letter case or a final full stop."""
    seen: dict[str, str] = {}
    for name in names:
        if seen.setdefault(fold(name), name) != name:
            return seen[fold(name)], name
    return None


def extended(
    had: Sequence[str],
    found: Iterable[str],
    options: FileOptions,
    what: str,
    order: Callable[[str], Any] = in_order,
) -> tuple[str, ...]:
    """The names that a run `had`, and then those `found` that are new. `what` says what of."""
    names = (*had, *sorted(set(found) - set(had), key=order))
    if options.match_case is None and len(names) > len(had) and (pair := lookalikes(names)):
        raise InputError(
            f"the {what} '{pair[0]}' is also spelled '{pair[1]}'. Set this to false wherever the "
            "files are read if they are one value, or to true at every party if they are two.",
            "data.match_case",
        )
    return names


def recode(groups: Grouping, names: Sequence[str]) -> Indices:
    """Each row's index in `names`, or -1."""
    places = {name: at for at, name in enumerate(names)}
    return np.array([*(places.get(name, -1) for name in groups.names), -1])[groups.codes]


def distinct_values(column: pa.ChunkedArray, options: FileOptions) -> Grouping:
    """Groups the rows by a column's tidied values. A missing value has the code -1."""
    if pa.types.is_floating(column.type):
        column = pc.if_else(pc.is_nan(column), None, column)
    coded = as_text(column).combine_chunks().dictionary_encode()
    names = [tidy(text) for text in coded.dictionary.to_pylist()]
    names = ["" if name in (options.missing_values or ()) else name for name in names]
    if not options.match_case:  # Each format spells a boolean its own way.
        names = [name.lower() if name in _BOOLEANS else name for name in names]
    return renamed(Grouping(np.asarray(coded.indices, dtype=np.int64), ()), names)


def renamed(groups: Grouping, names: Sequence[str]) -> Grouping:
    """Groups that get one name become one. An empty name is a missing value."""
    kept = tuple(sorted(set(names) - {""}, key=in_order))
    return Grouping(recode(Grouping(groups.codes, tuple(names)), kept), kept)


def respelled(groups: Grouping, known: Iterable[str]) -> Grouping:
    """The groups, of which each takes the `known` name that differs from its own in case alone."""
    spellings = {fold(name): name for name in known}
    return renamed(groups, [spellings.get(fold(name), name) for name in groups.names])


def first_row(groups: Grouping, code: int) -> int:
    """The first row of a group."""
    return int((groups.codes == code).argmax())
