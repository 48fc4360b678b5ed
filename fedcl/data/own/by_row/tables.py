"""Tables whose form follows from their header, and whose cells are never typed by column."""

import codecs
import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcl.core.errors import InputError, suggest
from fedcl.data.examples import Mask
from fedcl.data.naming import column_key
from fedcl.data.own.options import FILE, FileOptions
from fedcl.data.own.tables import Table, numbered
from fedcl.data.own.tables.delimited import SEPARATORS, with_tabs
from fedcl.data.own.tables.formats import format_of, read_bytes, read_parquet
from fedcl.data.own.tables.header import HEAD, name_columns, numbered_columns
from fedcl.data.own.tables.table import RENAME_IT
from fedcl.data.own.tables.workbook import read_sheets

Cells = Sequence[str]
_log = logging.getLogger(__name__)


def read_table(path: Path, needed: Collection[str], options: FileOptions) -> Table:
    """Read a table of any format. Its header is the first row that has all the `needed` names."""
    match format_of(path):
        case "parquet":
            return read_parquet(path).renamed(options.scenario_name)
        case "workbook":
            return _read_workbook(path, needed, options)
        case "json":
            return _read_json(str(path), _lines(read_bytes(path), options), options)
    return _read_delimited(str(path), _lines(read_bytes(path), options), needed, options)


def _lines(content: bytes, options: FileOptions) -> list[str]:
    """Each line is decoded by itself, so one in Windows-1252 does not garble those in UTF-8."""
    encoding = options.encoding
    if encoding is None and content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-32" if content.startswith(codecs.BOM_UTF32_LE) else "utf-16"
    if encoding is not None:
        content = content.decode(encoding, errors="replace").encode(errors="replace")
    return [_decode(line) for line in content.removeprefix(codecs.BOM_UTF8).splitlines()]


def _decode(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252", errors="replace")


def _read_delimited(
    origin: str, lines: list[str], needed: Collection[str], options: FileOptions
) -> Table:
    """A line is a row. If a quote could span lines, one left open would swallow the rows below."""
    separators = [options.separator] if options.separator else [*SEPARATORS, "spaces"]
    if width := _numbered_width(needed, options):
        rows = _lists(_first_cells(line, separators, width) for line in lines)
        return _table(origin, numbered_columns(width), rows, 0, options.separator == ";")
    candidates = [(at, mark) for at in range(min(HEAD, len(lines))) for mark in separators]
    headers = [_renamed(_split(lines[at], mark) or [], options) for at, mark in candidates]
    found = _find_header(origin, headers, needed)
    at, separator = candidates[found]
    rows = _split_all(lines[at + 1 :], separator)
    return _table(origin, headers[found], rows, at + 1, separator == ";")


def _split_all(lines: list[str], separator: str) -> pa.ListArray:
    if separator == "spaces" or any('"' in line for line in lines):
        return _lists(_split(line, separator) for line in lines)
    # Without quotes `_split` does just this, far more slowly.
    return pc.split_pattern(pa.array(lines, pa.string()), separator)


def _split(line: str, separator: str) -> Cells | None:
    """A line's cells, or None if it leaves a quote open."""
    if separator == "spaces":
        line = with_tabs(line.encode()).decode()
        separator = "\t"
    if '"' not in line:
        return line.split(separator)
    reader = csv.reader([line, ""], delimiter=separator)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    return cells if reader.line_num == 1 else None


def _first_cells(line: str, separators: Sequence[str], width: int) -> Cells | None:
    """Without a header, a line is split by the first separator that gives it enough cells."""
    for separator in separators:
        cells = _split(line, separator) or []
        if len(cells) >= width:
            return cells[:width]
    return None if line.strip() else []


def _numbered_width(needed: Collection[str], options: FileOptions) -> int:
    """The last column that the scenario uses of a table without a header. 0 if it has a header."""
    found = [re.fullmatch(r"column(\d{1,5})", column_key(name)) for name in needed]
    if options.header or (options.header is None and not all(found)):
        return 0
    others = [re.fullmatch(r"column(\d{1,5})", name) for name in options.roles().values()]
    return max((int(number[1]) for number in (*found, *others) if number), default=1)


def _find_header(origin: str, rows: Sequence[Cells], needed: Collection[str]) -> int:
    lacking = []
    for at, row in enumerate(rows):
        keys = set(map(column_key, row))
        lacking.append([name for name in needed if column_key(name) not in keys])
        if not lacking[-1]:
            return at
    if not rows:
        raise InputError(f"{origin} is empty")
    nearest = min(range(len(rows)), key=lambda at: len(lacking[at]))
    name = lacking[nearest][0]
    hint = suggest(name, rows[nearest][:200])
    raise InputError(f"{origin} has no column '{name}'. {hint} {RENAME_IT}")


def _renamed(header: Cells, options: FileOptions) -> Cells:
    return [options.scenario_name(name) for name in header]


def _read_workbook(path: Path, needed: Collection[str], options: FileOptions) -> Table:
    sheets = {
        name: [[_spell(cell, options) for cell in row] for row in rows]
        for name, rows in read_sheets(path, options.sheet).items()
    }
    if width := _numbered_width(needed, options):
        names = list(sheets)
        header: Cells = numbered_columns(width)
        above = 0
    else:
        candidates = [(name, at) for name in sheets for at in range(min(HEAD, len(sheets[name])))]
        headers = [_renamed(sheets[name][at], options) for name, at in candidates]
        found = _find_header(str(path), headers, needed)
        header = headers[found]
        above = candidates[found][1] + 1
        keys = set(map(column_key, needed))
        fitting = (keys <= set(map(column_key, row)) for row in headers)
        names = [name for (name, _), fits in zip(candidates, fitting, strict=True) if fits]
    if len(set(names)) > 1:
        listed = ", ".join(dict.fromkeys(names))
        raise InputError(f"{path} has several sheets that could be meant: {listed}", "data.sheet")
    rows = _lists(row[: len(header)] for row in sheets[names[0]][above:])
    return _table(str(path), header, rows, above)


def _read_json(origin: str, lines: list[str], options: FileOptions) -> Table:
    """An object for each row. A column that no row has is empty, since any row could lack it."""
    items: list[Any]
    if "".join(lines[:HEAD]).lstrip().startswith("["):
        items = _parse_json("\n".join(lines))
        if items is None:
            items = [_parse_json(line) for line in lines]
    else:
        items = [_parse_json(line) if line.strip() else {} for line in lines]
    assert options.public is not None
    names = [*options.roles().values(), *(options.time or ()), "label", *options.public.ranges]
    names += [*options.public.categories, *options.answers]
    header = [key for key in dict.fromkeys(map(column_key, names)) if key != FILE]

    def cells(item: Any) -> Cells | None:
        if not isinstance(item, dict):
            return None
        values = {column_key(options.scenario_name(name)): value for name, value in item.items()}
        if options.label is None:
            values.setdefault("label", values.get("y"))
        return [_spell(values.get(key), options) for key in header]

    return replace(_table(origin, header, _lists(map(cells, items)), 0), named_by_row=True)


def _parse_json(text: str) -> Any:
    try:
        return json.loads(text, parse_int=str)
    except (ValueError, RecursionError):
        return None


def _spell(cell: Any, options: FileOptions) -> str:
    """A typed cell as text that reads back as the same value."""
    if type(cell) is float:
        return str(cell).removesuffix(".0").replace(".", options.decimal or ".")
    return "" if cell is None else str(cell).encode(errors="replace").decode()


def _lists(rows: Iterable[Cells | None]) -> pa.ListArray:
    return pa.array(rows, pa.list_(pa.string()))


def _table(
    origin: str, header: Cells, rows: pa.ListArray, above: int, semicolons: bool = False
) -> Table:
    """The rows that fit the header. `above` counts the lines before them, and null fits none."""
    names = name_columns(origin, header, above)
    while not names[-1]:
        names.pop()
    widths = np.asarray(pc.list_value_length(rows).fill_null(0))
    fits = widths >= len(names)
    longer = np.flatnonzero(widths > len(names))
    fits[longer] = _are_blank(pc.list_slice(rows.take(longer), len(names)))
    filled = ~_are_blank(rows)
    if len(unfit := np.flatnonzero(filled & ~fits)):
        note = "%s, row %d does not fit the table's columns, so it is left out (%d such rows)."
        _log.warning(note, origin, unfit[0] + above + 1, len(unfit))
    kept = np.flatnonzero(filled & fits)
    starts = np.asarray(rows.offsets)[kept]
    columns = {
        name: pa.chunked_array([rows.values.take(starts + at)])
        for at, name in enumerate(names)
        if name
    }
    return Table(origin, columns, len(kept), numbered(origin, kept + above + 1), semicolons)


def _are_blank(rows: pa.ListArray) -> Mask:
    blank = pc.match_substring_regex(pc.binary_join(rows, ""), r"^[\s\x1a\x00]*$")
    return np.asarray(blank.fill_null(fill_value=False))
