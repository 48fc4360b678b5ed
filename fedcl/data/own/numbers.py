"""Numbers as people write them.

pyarrow converts plain numbers. It, pandas and DuckDB must all be told the decimal mark, and none
reads `(5)` or `5-`, so those parts are here.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcl.data.examples import Mask
from fedcl.data.own.tables import Table

NOT_AVAILABLE = ("na", "n/a", "nan", "null", "#n/a", "<na>")
_NO_NUMBER = (
    *NOT_AVAILABLE,
    "",
    "none",
    "n.a.",
    "missing",
    "?",
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
    "#div/0!",
    "#value!",
    "#ref!",
    "#name?",
    "#num!",
    "#null!",
)
_OTHER = {".": ",", ",": "."}
_GLANCE = 500


def _pattern(mark: str) -> str:
    grouped = rf"[1-9]\d{{0,2}}([{_OTHER[mark]} '\x{{2019}}]\d{{3}})+"
    return rf"^[+-]?((({grouped}|\d+)([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?|inf|infinity)$"


@dataclass(frozen=True)
class Numerals:
    """A column of numbers whose decimal mark may not be known yet."""

    text: pa.ChunkedArray
    """Null where the value is missing."""
    plain: NDArray[np.float64] | None
    """The values, if the only mark in them is `mark`, or a point where that is not known."""
    mark: str | None
    """The decimal mark, if a value shows it."""


def is_numeric(column: pa.ChunkedArray) -> bool:
    """Whether the file stores the column as numbers, and not as text."""
    kind = column.type
    return bool(
        pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
    )


def as_floats(column: pa.ChunkedArray) -> NDArray[np.float64]:
    """Casts a column to float64, with NaN for a missing value."""
    return np.asarray(column.cast(pa.float64(), safe=False), dtype=np.float64)


def recognise(table: Table, name: str, markers: Collection[str], sure: bool) -> Numerals | None:
    """Recognises a column of text as numbers, and finds its decimal mark if a value shows it.

    Returns None for other text, unless the caller is `sure` that it must be numbers.
    """
    text = table.columns[name]
    if (plain := _plainly(text)) is None and (quick := _commonly(text, markers)):
        if quick.mark:
            return quick
        text = quick.text
        plain = quick.plain
    if plain is None:
        coded = text.combine_chunks().dictionary_encode()
        values = _clean(coded.dictionary, markers)
        if (plain := _plainly(values)) is None:
            codes = np.asarray(coded.indices)
            if not _are_numbers(table, name, values, codes, sure):
                return None
        else:
            plain = plain[np.asarray(coded.indices)]
        text = pa.chunked_array([values.take(coded.indices)])
    if plain is not None and not pc.any(pc.match_substring(text, ".")).as_py():
        return Numerals(text, plain, None)
    if plain is not None and _only(text[:_GLANCE], ".").any():
        return Numerals(text, plain, ".")
    shown = {mark: rows for mark in _OTHER if (rows := _only(text, mark)).any()}
    if len(shown) == 2:
        row = int(min(shown.values(), key=np.count_nonzero).argmax())
        cause = f"'{text[row]}' has another decimal mark than the rest of the column. Mend it."
        raise table.fault(row, name, cause, "data.decimal")
    return Numerals(text, plain, next(iter(shown), None))


def evaluate(
    table: Table, name: str, numerals: Numerals, given: str | None, shown: Collection[str]
) -> NDArray[np.float64]:
    """Converts a column to floats, or refuses it if its decimal mark is ambiguous.

    `given` is the mark that the user set, and `shown` holds those that the file's columns show.
    """
    text = numerals.text
    mark = given or numerals.mark
    if given and numerals.mark not in (None, given):
        row = int(_only(text, _OTHER[given]).argmax())
        cause = f"'{text[row]}' is not a number with the decimal mark '{given}'"
        raise table.fault(row, name, cause, "data.decimal")
    if mark is None and len(shown) == 1:
        [mark] = shown
    if mark is None:
        doubtful = np.asarray(pc.match_substring(text, ",").fill_null(fill_value=False))
        if table.semicolons or shown:
            has_point = pc.match_substring(text, ".").fill_null(fill_value=False)
            doubtful = doubtful | np.asarray(has_point)
        for row in np.flatnonzero(doubtful)[:1]:
            cause = (
                f"'{text[row]}' may have three decimals, or be in the thousands. Set data.decimal "
                'to "." or ",".'
            )
            raise table.fault(row, name, cause, "data.decimal")
        mark = "."
    if numerals.plain is not None and (
        mark == (numerals.mark or ".") or not pc.any(pc.match_substring(text, ".")).as_py()
    ):
        return numerals.plain
    return _with_mark(text, mark)


@dataclass(frozen=True)
class Cells:
    """A column's numbers, each read without regard to the others."""

    values: NDArray[np.float64]
    """NaN where a value is missing or unread."""
    unread: Mask
    """The cells that hold something, but no clear number."""
    doubtful: Mask
    """The cells such as 1.234, if others in the column have decimal commas."""


def each_by_itself(
    text: pa.ChunkedArray, markers: Collection[str], given: str | None, semicolons: bool
) -> Cells:
    """Reads each cell with the `given` decimal mark, or else with the one that the cell shows.

    1,234 shows none, and is unread. 1.234 has a decimal point, except between `semicolons`.
    """
    mark = given or "."
    # Most cells need only a cast, which is far quicker than the full rules and agrees with them.
    plain = _matches(text, rf"^-?\d+([{mark}]\d+)?$")
    values = np.full(len(text), np.nan)
    bare = text.filter(plain)
    values[plain] = as_floats(bare if mark == "." else pc.replace_substring(bare, mark, "."))
    rest = np.flatnonzero(~plain)
    cleaned = _clean(text.take(rest).combine_chunks(), markers)
    fits = {mark: _matches(cleaned, _pattern(mark)) for mark in _OTHER}
    either = fits["."] & fits[","] & _matches(cleaned, "[.,]")
    for shown, rows in fits.items():
        if given in (None, shown):
            values[rest[rows]] = _with_mark(cleaned.filter(rows), shown)
    doubtful = np.zeros(len(text), np.bool_)
    present = plain.copy()
    present[rest] = np.asarray(cleaned.is_valid())
    if given is None:
        pointed = either & _matches(cleaned, "[.]")
        values[rest[either]] = np.nan
        values[rest[pointed]] = _with_mark(cleaned.filter(pointed), ".")
        if semicolons or (fits[","] & ~fits["."]).any():
            doubtful = plain & _matches(text, _pattern(",")) & _matches(text, "[.]")
            doubtful[rest] = pointed
        if semicolons:
            values[doubtful] = np.nan
    unread = np.isnan(values) & present
    return Cells(values=values, unread=unread, doubtful=doubtful & ~unread)


def _with_mark(text: pa.ChunkedArray, mark: str) -> NDArray[np.float64]:
    bare = pc.replace_substring_regex(text, rf"[{_OTHER[mark]} '\x{{2019}}]", "")
    return as_floats(pc.replace_substring(bare, mark, "."))


def marked(values: NDArray[np.float64], markers: Sequence[str]) -> Mask:
    """Where the values are numbers that stand for a missing one, such as -999."""
    numbers = (_plainly(pa.array([marker])) for marker in markers)
    return np.isin(values, [number[0] for number in numbers if number is not None])


def _plainly(text: pa.ChunkedArray) -> NDArray[np.float64] | None:
    try:
        as_floats(text[:_GLANCE])  # A cast that fails still goes through every row.
        return as_floats(text)
    except pa.ArrowInvalid:
        return None


def _commonly(text: pa.ChunkedArray, markers: Collection[str]) -> Numerals | None:
    """The usual departures, at a fraction of the cost of all: padding, gaps and decimal commas."""
    text = pc.ascii_trim_whitespace(text)
    gaps = pa.array([*_NO_NUMBER, "NA", "N/A", "#N/A", "NULL", *markers])
    text = pc.if_else(pc.is_in(text, gaps), None, text)
    if (plain := _plainly(text)) is not None:
        return Numerals(text, plain, None)
    if _only(text[:_GLANCE], ",").any() and not pc.any(pc.match_substring(text, ".")).as_py():
        plain = _plainly(pc.replace_substring(text, ",", "."))
    return None if plain is None else Numerals(text, plain, ",")


def _clean(values: pa.Array, markers: Collection[str]) -> pa.Array:
    values = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_normalize(values, "NFKC")))
    missing = pc.is_in(values, pa.array([*_NO_NUMBER, *(m.lower() for m in markers)]))
    values = pc.if_else(missing, None, pc.replace_substring(values, "\u2212", "-"))
    # Accountants write a negative number as (5) or 5-.
    return pc.replace_substring_regex(values, r"^\((\d[^()]*)\)$|^(\d[^-]*)-$", r"-\1\2")


def _are_numbers(
    table: Table, name: str, values: pa.Array, codes: NDArray[np.int32], sure: bool
) -> bool:
    """Refuses a column that is neither numbers nor text."""
    absent = np.asarray(values.is_null())
    numbers = _matches(values, _pattern(".")) | _matches(values, _pattern(","))
    wrong = (~numbers & ~absent)[codes]
    if not wrong.any():
        return True
    with_units = _matches(values, r"^[+-]?[$€£¥<>]? ?[+-]?\d[\d.,]* ?[^\d\s]{0,5}$")
    measured = with_units.mean() > 0.9 and with_units.sum() > 20
    if sure or measured or numbers[codes].sum() >= wrong.sum():
        row = int(wrong.argmax())
        # A target, or a column that a run has begun with, can become nothing else.
        cures = "Mend it, or list it in data.missing_values."
        if not sure:
            cures = (
                "Mend it, list it in data.missing_values, or list the column in data.categorical "
                "or data.ignore."
            )
        cause = f"{str(table.columns[name][row])[:60]!r} is not a number. {cures}"
        raise table.fault(row, name, cause, "data.path")
    return False


def _only(text: pa.ChunkedArray, mark: str) -> Mask:
    """The values that are numbers with this decimal mark and not with the other."""
    return _matches(text, _pattern(mark)) & ~_matches(text, _pattern(_OTHER[mark]))


def _matches(text: pa.ChunkedArray, pattern: str) -> Mask:
    found = pc.match_substring_regex(text, pattern, ignore_case=True)
    return np.asarray(found.fill_null(fill_value=False), dtype=np.bool_)
