"""When each row was recorded, as a number that sorts the rows and measures the gaps between them.

A date becomes seconds since 1970. A plain number, such as a count of milliseconds, stays as it is.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import date, timedelta

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcl.data.examples import Grouping
from fedcl.data.naming import column_key, month_number
from fedcl.data.own import dates, numbers
from fedcl.data.own.groups import distinct_values, first_row
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table, as_text

Times = NDArray[np.float64]
PARTS = {"year": 0, "month": 0, "day": 86400, "hour": 3600, "minute": 60, "second": 1}
"""The columns that a time may be given in, with the seconds in each where that is fixed."""
DAY_S = 86400
_KEY = "data.time"
_CLOCK = (
    r"(?:^|[T ,])(?P<h>\d{1,2})[:.](?P<m>\d\d)(?:[:.](?P<s>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[AaPp])?\.?[Mm]?\.?(?: ?(?:Z|UTC|[+-]\d\d:?\d*))?$"
)
_TIME_NAME = re.compile(r"(^| )(time ?(stamp)?|date ?(time)?|day|epoch|unix|ts|created|at)( |$)")
_SERIAL_OF_1970 = 25569
"""A spreadsheet's number for 1 January 1970."""
_UNIX = (3e8, 5e9)
"""The Unix times that are taken for dates: the years 1979 to 2128."""


def date_columns(table: Table, skipped: Collection[str | None]) -> list[str]:
    """The columns that hold dates, or that are named as times and hold dates as numbers."""
    return [name for name in table.columns if name not in skipped and holds_dates(table, name)]


def holds_dates(table: Table, name: str) -> bool:
    """Whether a column's first values are dates."""
    column = table.columns[name][:20]
    if pa.types.is_nested(column.type) or "binary" in str(column.type):
        return False
    texts = [text.strip() for text in as_text(column).to_pylist() if text.strip()]
    numbered = bool(texts) and all(map(dates.is_day_number, texts))
    if _TIME_NAME.search(column_key(name)) and (numbered or holds_unix_times(table, name)):
        return True
    return bool(texts) and not numbers.is_numeric(column) and all(map(dates.is_date, texts))


def holds_unix_times(table: Table, name: str) -> bool:
    """Whether a column's first values are all Unix times, in seconds or a thousandth part."""
    texts = [text.strip() for text in as_text(table.columns[name][:20]).to_pylist() if text.strip()]
    return bool(texts) and all(map(_is_unix, texts))


def read_times(table: Table, names: Sequence[str], options: FileOptions) -> tuple[Times, bool]:
    """Each row's time, or NaN, from one column or from its parts. Also whether these are dates."""
    if len(names) > 1 and not holds_dates(table, names[0]) and column_key(names[0]) in PARTS:
        return _from_parts(table, names, options), True
    times, dated = _one_column(table, names[0], options)
    if len(names) > 2 or (len(names) == 2 and not dated):
        cause = f"name one column, a date and a time of day, or parts among {', '.join(PARTS)}"
        raise table.fault(0, names[0], cause, _KEY)
    for name in names[1:]:
        text = as_text(table.columns[name])
        unit = PARTS.get(column_key(name))
        clock = time_of_day(text)
        if unit and np.isnan(clock).all():
            clock = _numbers(table, name, options) * unit
        for row in np.flatnonzero(np.isnan(clock) & ~_blank(text))[:1]:
            raise table.fault(row, name, f"'{text[row]}' is not a time of day", _KEY)
        times = times + clock
    return times, dated


def days_of(times: Times) -> Grouping:
    """The rows by day, each named as 2024-01-31. A row without a time has the code -1."""
    known = ~np.isnan(times)
    days, codes = np.unique(times[known] // DAY_S, return_inverse=True)
    every = np.full(len(times), -1)
    every[known] = codes
    return Grouping(
        every, tuple(days.astype(np.int64).astype("datetime64[D]").astype(str).tolist())
    )


def _one_column(table: Table, name: str, options: FileOptions) -> tuple[Times, bool]:
    column = table.flat(name, _KEY)
    if pa.types.is_timestamp(column.type) and column.type.tz is None:
        micro = column.cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return numbers.as_floats(micro) / 1e6, True
    text = pc.utf8_trim_whitespace(as_text(column))
    sample = [value for value in text[:200].to_pylist() if value]
    spelled = options.date_format or any(dates.is_date(value) for value in sample[:20])
    named = _TIME_NAME.search(column_key(name)) or name == table.find(options.task or "")
    counted = named and all(dates.is_day_number(value) for value in sample)
    if sample and counted and not spelled and len(re.split("[.,]", sample[0])[0]) == 5:
        return np.round((_numbers(table, name, options) - _SERIAL_OF_1970) * DAY_S), True
    if sample and not spelled and any(":" in value for value in sample):
        times = time_of_day(text)
        for row in np.flatnonzero(np.isnan(times) & ~_blank(text))[:1]:
            raise table.fault(row, name, f"'{text[row]}' is not a date or a time of day", _KEY)
        return times, False
    if not sample or not (spelled or counted):
        times = _numbers(table, name, options)
        scale = _unix_scale(times)
        return (times / scale, True) if scale else (times, False)
    days = distinct_values(pc.replace_substring_regex(text, dates.TIME_OF_DAY, ""), options)
    try:
        written, _ = dates.to_periods(days.names, options.date_format, "day")
    except dates.DateError as error:
        raise table.fault(first_row(days, error.at), name, str(error), error.key) from None
    starts = np.array(written, "datetime64[D]").astype(np.float64) * DAY_S
    times = np.append(starts, np.nan)[days.codes]
    if pc.any(pc.match_substring(text, ":")).as_py():
        times += np.nan_to_num(time_of_day(text))
    return times, True


def _from_parts(table: Table, names: Sequence[str], options: FileOptions) -> Times:
    named = {column_key(name): name for name in names}
    if named.keys() != set(list(PARTS)[: len(names)]):
        cause = f"the parts of a time are the first few of {', '.join(PARTS)}"
        raise table.fault(0, names[0], cause, _KEY)
    limits = {"year": 9999, "month": 12, "day": 31, "hour": 24, "minute": 59, "second": 61}
    values = {}
    for part, name in named.items():
        spelled = distinct_values(table.flat(name, _KEY), options)
        if part == "month" and spelled.names and all(map(month_number, spelled.names)):
            month_numbers = np.array([*map(month_number, spelled.names), np.nan], float)
            part_values = month_numbers[spelled.codes]
        else:
            part_values = _numbers(table, name, options)
        least = 1 if part in ("month", "day") else 0
        for row in np.flatnonzero((part_values > limits[part]) | (part_values < least))[:1]:
            raise table.fault(row, name, f"there is no {part} {part_values[row]:g}", _KEY)
        values[part] = part_values
    months = (values["year"] - 1970) * 12 + values["month"] - 1
    first = np.nan_to_num(months).astype(np.int64).astype("datetime64[M]").astype("datetime64[D]")
    times: Times = first.astype(np.float64) * DAY_S + months * 0  # which keeps a NaN
    for part, part_values in values.items():
        start = 1 if part == "day" else 0
        times += (part_values - start) * PARTS[part]
    return times


def time_of_day(text: pa.ChunkedArray) -> Times:
    """The seconds since midnight at the end of each text, or NaN."""
    coded = text.combine_chunks().dictionary_encode()
    found = pc.extract_regex(pc.utf8_trim_whitespace(coded.dictionary), _CLOCK)

    def field(name: str) -> Times:
        values = pc.replace_substring(pc.struct_field(found, name), ",", ".")
        return numbers.as_floats(pc.if_else(pc.equal(values, ""), "0", values))

    half = pc.utf8_lower(pc.struct_field(found, "half")).fill_null("")
    twelve, after = (np.asarray(flag) for flag in (pc.not_equal(half, ""), pc.equal(half, "p")))
    hours = np.where(twelve, field("h") % 12 + 12 * after, field("h"))
    seconds: Times = hours * 3600 + field("m") * 60 + field("s")
    return seconds.take(np.asarray(coded.indices))


def _numbers(table: Table, name: str, options: FileOptions) -> Times:
    column = table.columns[name]
    if numbers.is_numeric(column):
        return numbers.as_floats(column)
    table = replace(table, columns={name: as_text(column)})
    found = numbers.recognise(table, name, options.missing_values or (), sure=True)
    assert found is not None
    return numbers.evaluate(table, name, found, options.decimal, [found.mark or "."])


def _unix_scale(times: Times) -> float | None:
    """How many of their units make a second, if these are Unix times."""
    known = times[~np.isnan(times)]
    for scale in (1, 1e3, 1e6, 1e9) if len(known) else ():
        if _UNIX[0] * scale < known.min() and known.max() < _UNIX[1] * scale:
            return scale
    return None


def unix_day(text: str) -> date | None:
    """The day of a Unix time, in seconds or a thousandth part. None for any other text."""
    if not _is_unix(text):
        return None
    number = float(text.replace(",", "."))
    seconds = number / (_unix_scale(np.array([number])) or 1)
    return date(1970, 1, 1) + timedelta(seconds // DAY_S)


def _is_unix(text: str) -> bool:
    number = re.fullmatch(r"\d+([.,]\d+)?(e\+?\d+)?", text, re.IGNORECASE)
    return bool(number and _unix_scale(np.array([float(text.replace(",", "."))])))


def _blank(text: pa.ChunkedArray) -> NDArray[np.bool_]:
    return np.asarray(pc.equal(pc.utf8_trim_whitespace(text), ""), dtype=np.bool_)
