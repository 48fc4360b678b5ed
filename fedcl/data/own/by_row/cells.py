"""Numbers, names and dates, each read from its own cell and the scenario."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.examples import Grouping, Mask
from fedcl.data.naming import fold, tidy
from fedcl.data.own import dates, numbers, times
from fedcl.data.own.groups import distinct_values
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table, as_text

_PLAIN_NUMBER = re.compile(r"[+-]?\d{1,15}([.,]\d*)?")
_log = logging.getLogger(__name__)


def read_numbers(table: Table, name: str, options: FileOptions) -> tuple[NDArray[np.float64], Mask]:
    """A column's values, with NaN for a missing one, and which cells could not be read."""
    column = table.flat(name, "data.public.ranges")
    markers = options.missing_values or ()
    if numbers.is_numeric(column):
        values = numbers.as_floats(column)
        unread = np.zeros(table.rows, np.bool_)
    else:
        found = numbers.each_by_itself(as_text(column), markers, options.decimal, table.semicolons)
        values = found.values
        unread = found.unread
        if found.doubtful.any():
            row = int(found.doubtful.argmax())
            note = (
                "%s, column '%s': the point of %r is read as a decimal mark, though other rows "
                "have decimal commas. Set data.decimal if it marks thousands."
            )
            _log.warning(note, table.place(row), name, str(column[row]))
    return np.where(numbers.marked(values, markers), np.nan, values), unread


def read_names(table: Table, name: str, options: FileOptions) -> Grouping:
    """A column's values as they are spelled. A missing value has the code -1."""
    return distinct_values(table.flat(name, "data.public"), options)


def match(found: Grouping, declared: Sequence[str], options: FileOptions) -> Indices:
    """Each row's place among the `declared` names, or -1.

    A value that is none of them may be one in other letter case, or the same number.
    """

    def loosely(text: str) -> str | float:
        if _PLAIN_NUMBER.fullmatch(text) and ("," not in text or options.decimal == ","):
            return float(text.replace(",", "."))
        return text if options.match_case else fold(text)

    exact = {tidy(name): at for at, name in enumerate(declared)}
    alike = Counter(map(loosely, exact))
    loose = {loosely(name): at for name, at in exact.items() if alike[loosely(name)] == 1}
    places = [exact.get(name, loose.get(loosely(name), -1)) for name in found.names]
    return np.array([*places, -1])[found.codes]


def read_periods(table: Table, name: str, options: FileOptions) -> tuple[Grouping, Mask]:
    """The name of each row's task, and which cells should be dates and are no clear ones."""
    found = read_names(table, name, options)
    period = options.period
    if period is None or period == "none":
        return found, np.zeros(table.rows, np.bool_)
    days = [_day(text, options) for text in found.names]
    names = [
        dates.period_name(day, period) if day else text
        for day, text in zip(days, found.names, strict=True)
    ]
    undated = np.array([*(day is None for day in days), False])[found.codes]
    return Grouping(found.codes, tuple(names)), undated


def read_times(table: Table, name: str, options: FileOptions) -> NDArray[np.float64]:
    """Each row's time: seconds since 1970 for a date, else its number or time of day, else NaN."""
    found = read_names(table, name, options)
    text = pa.chunked_array([found.names], pa.string())
    counted = numbers.each_by_itself(text, (), options.decimal, table.semicolons).values
    clock = times.time_of_day(text)
    days = _seconds(found.names, lambda value: _day(value, options))
    written = np.where(np.isnan(days), clock, days + np.nan_to_num(clock))
    return np.append(np.where(np.isnan(counted), written, counted), np.nan)[found.codes]


def _seconds(texts: Sequence[str], day_of: Callable[[str], date | None]) -> NDArray[np.float64]:
    days = np.array([day_of(text) for text in texts], "datetime64[D]")
    return np.where(np.isnat(days), np.nan, days.astype(np.float64) * times.DAY_S)


def _day(text: str, options: FileOptions) -> date | None:
    day = dates.one_date(re.sub(dates.TIME_OF_DAY, "", text), options.date_format)
    return day or times.unix_day(text)
