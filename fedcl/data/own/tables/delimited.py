"""CSV and TSV files. pyarrow parses the cells.

The separator and the header are found here, because the sniffers of DuckDB and pandas misread a
file that has a title above its header, and do not say so.
"""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from fedcl.core.errors import InputError
from fedcl.data.own.tables.header import (
    HEAD,
    find_header,
    has_header,
    name_columns,
    numbered_columns,
    trim,
)
from fedcl.data.own.tables.table import Table
from fedcl.data.text import decode

SEPARATORS = "\t;|,"
_HEAD_BYTES = 1 << 22
_log = logging.getLogger(__name__)


def read_delimited(
    origin: str,
    content: bytes,
    wanted: Collection[str],
    *,
    separator: str | None,
    encoding: str | None,
    header: bool | None,
) -> Table:
    """Reads delimited text into columns of text, after finding its separator and its header."""
    content = as_utf8(origin, content, encoding)
    lines = _first_lines(content)
    marks = SEPARATORS if separator in (None, "spaces") else separator or ""
    best = max(marks, key=lambda mark: _fit(_head(lines, mark)[0], wanted))
    single = separator is None and _usual_width(_head(lines, best)[0]) < 2
    if separator == "spaces" or (single and _has_even_rows(with_tabs("".join(lines).encode()))):
        content = with_tabs(content)
        best = "\t"
        lines = _first_lines(content)
    separator = best
    rows, ends = _head(lines, separator)
    if not any(map(any, rows)):
        raise InputError(f"{origin} is empty")
    at, hits = find_header(rows, wanted)
    if has_header(origin, rows, at, hits, header):
        names = name_columns(origin, rows[at], at + 1)
    else:
        at = find_header(rows, ())[0] - 1
        names = numbered_columns(len("\0".join(rows[at + 1]).rstrip("\0").split("\0")))
    if _has_row_names(names, rows[at + 1 :]):
        names = ["", *names]
    # The header and the rows may each end in separators that the other lacks.
    width = max(_usual_width(rows[at + 1 :]), max(i for i, n in enumerate(["_", *names]) if n), 1)
    names = (names + [""] * width)[:width]
    body = pa.py_buffer(content)[len("".join(lines[: [0, *ends][at + 1]]).encode()) :]
    if not len(body):
        raise InputError(f"{origin} has a header and no rows")
    columns, skipped = _parse(origin, body, separator, width, at + 1)
    numbers = np.delete(np.arange(len(columns[0]) + len(skipped)), skipped) + at + 2
    table = trim(origin, names, columns, numbers, separator == ";")
    if b'"' in content:
        _check_quotes(table, separator, width)
    return table


def _first_lines(content: bytes) -> list[str]:
    top = content[:_HEAD_BYTES].decode(errors="ignore")
    return list(islice(io.StringIO(top, newline=""), 4 * HEAD))


def with_tabs(content: bytes) -> bytes:
    """With a tab for each run of spaces between two cells."""
    content = re.sub(rb"(?m)^[ \t]+|[ \t]+(?=\r|$)", b"", content)
    if b'"' not in content:
        return re.sub(rb"[ \t]+", b"\t", content)
    return re.sub(rb'("[^"]*")|[ \t]+', lambda found: found[1] or b"\t", content)


def _has_even_rows(content: bytes) -> bool:
    rows = [row for row in _head(_first_lines(content), "\t")[0] if row]
    width = _usual_width(rows)
    return width > 1 and sum(len(row) == width for row in rows) >= 0.9 * len(rows) - 1


def _has_row_names(names: list[str], rows: list[list[str]]) -> bool:
    """R writes each row's name before it, and no name for that column."""
    rows = [row for row in rows if "".join(row).strip()]
    longer = all(len(row) == len(names) + 1 and row[-1].strip() for row in rows)
    return longer and all(names) and len({row[0] for row in rows}) == len(rows) > 1


def as_utf8(origin: str, content: bytes, encoding: str | None) -> bytes:
    """A text file's content as UTF-8, without a byte-order mark."""
    try:
        text, used = (content.decode(encoding), encoding) if encoding else decode(content)
    except (UnicodeError, LookupError) as error:
        if isinstance(error, UnicodeDecodeError):
            origin += ", row " + str(content.count(b"\n", 0, error.start) + 1)
        tried = encoding or "UTF-8, UTF-16 or Windows-1252"
        cause = f"{origin}: this is not {tried} text. Save it as UTF-8, or name its encoding."
        raise InputError(cause, "data.encoding") from None
    if used == "cp1252" and not encoding:
        _log.warning("%s is read as Windows-1252. If it is not, save it as UTF-8.", origin)
    return text.removeprefix("\ufeff").encode()


def _head(lines: list[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """The first rows, and how many lines have been read at the end of each."""
    reader = csv.reader(lines, delimiter=separator)
    rows = []
    ends = []
    try:
        for row in islice(reader, HEAD):
            rows.append(row)
            ends.append(reader.line_num)
    except csv.Error:  # A cell without end. The full reading says where.
        pass
    return rows, ends


def _usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if "".join(row).strip())
    return max(widths, key=widths.__getitem__, default=0)


def _fit(rows: list[list[str]], wanted: Collection[str]) -> tuple[int, int]:
    width = _usual_width(rows)
    return find_header(rows, wanted)[1], sum(len(row) == width > 1 for row in rows)


def _parse(
    origin: str, body: pa.Buffer, separator: str, width: int, above: int
) -> tuple[list[pa.ChunkedArray], list[int]]:
    """Every cell as text, and the places of the empty rows that had to be skipped."""
    skipped = []
    ragged = []

    def on_ragged(row: Any) -> str:
        if row.text.replace(separator, "").strip(' \t"\x1a\0'):
            ragged.append(row)
            return "error"
        skipped.append(row.number - 1)
        return "skip"

    names = [str(at) for at in range(width)]
    try:
        table = arrow_csv.read_csv(
            pa.BufferReader(body),
            # Rows are only numbered when one thread reads them.
            arrow_csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 23),
            arrow_csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            arrow_csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowException as error:
        if not ragged:
            cause = f"{origin} cannot be read as a table. A quote may not be closed ({error})"
            raise InputError(cause[:400]) from None
        row = ragged[0]
        raise InputError(
            f"{origin}, row {row.number + above}: the table has {width} cells in a row, and this "
            f"has {row.actual_columns}: {row.text[:80]!r}. Mend or remove the row, if "
            f"{separator!r} is the separator.",
            "data.separator",
        ) from None
    return table.columns, skipped


def _check_quotes(table: Table, separator: str, width: int) -> None:
    """A quote that is left open swallows the rows below it, and may still leave a whole table."""
    for name, column in table.columns.items():
        broken = pc.match_substring(column, "\n")
        if pc.any(broken).as_py():
            full = pc.greater_equal(pc.count_substring(column, separator), width - 1)
            for row in np.flatnonzero(np.asarray(pc.and_(broken, full)))[:1]:
                raise table.fault(row, name, "a quote is opened and not closed")
