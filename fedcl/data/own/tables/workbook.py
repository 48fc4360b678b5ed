"""Excel and OpenDocument workbooks."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineError, CalamineWorkbook

from fedcl.core.errors import InputError, suggest
from fedcl.data.own.tables.header import (
    HEAD,
    find_header,
    has_header,
    name_columns,
    numbered_columns,
    trim,
)
from fedcl.data.own.tables.table import Table


def read_workbook(
    path: Path, sheet: str | None, wanted: Collection[str], header: bool | None
) -> Table:
    """Reads `sheet`, or else the one sheet whose header has most of the `wanted` names."""
    sheets = read_sheets(path, sheet)
    headers = {name: find_header(rows[:HEAD], wanted) for name, rows in sheets.items()}
    most = max(hits for _, hits in headers.values())
    name, *others = (name for name, (_, hits) in headers.items() if hits == most)
    if others:
        listed = ", ".join([name, *others])
        raise InputError(f"{path} has several sheets that could be meant: {listed}", "data.sheet")
    rows = sheets[name]
    at = headers[name][0]
    origin = f"{path}, sheet '{name}'" if sheet or len(sheets) > 1 else str(path)
    if has_header(origin, rows[:HEAD], at, most, header):
        names = name_columns(origin, rows[at], at + 1)
    else:
        names = numbered_columns(len(rows[at]))
        at = find_header(rows[:HEAD], ())[0] - 1
    if at + 1 == len(rows):
        raise InputError(f"{origin} has a header and no rows")
    columns = [_column(cells) for cells in zip(*rows[at + 1 :], strict=True)]
    numbers = np.arange(at + 1, len(rows)) + 1
    return trim(origin, names, columns, numbers)


def read_sheets(path: Path, sheet: str | None) -> dict[str, list[list[Any]]]:
    """The cells of `sheet`, or of each sheet that has any."""
    try:
        with path.open("rb") as file:
            book = CalamineWorkbook.from_filelike(file)
        if sheet is not None and sheet not in book.sheet_names:
            hint = suggest(sheet, book.sheet_names)
            raise InputError(f"{path} has no sheet '{sheet}'. {hint}", "data.sheet")
        sheets = {
            name: rows
            for name in ([sheet] if sheet else book.sheet_names)
            if (rows := book.get_sheet_by_name(name).to_python(skip_empty_area=False))
        }
    except CalamineError as error:
        raise InputError(f"{path} cannot be read as a workbook: {error}") from None
    if not sheets:
        raise InputError(f"{path} is empty")
    return sheets


def _column(cells: Sequence[Any]) -> pa.ChunkedArray:
    if all(type(cell) in (int, float) or cell == "" for cell in cells):
        return pa.chunked_array([[None if c == "" else float(c) for c in cells]], pa.float64())
    return pa.chunked_array([list(map(_text, cells))], pa.string())


def _text(cell: Any) -> str:
    """A number among text must not be spelled so that its point could mark thousands."""
    if type(cell) is not float:
        return str(cell)
    text = str(cell).removesuffix(".0")
    return f"{text}0" if text[-4:-3] == "." and text[-3:].isdecimal() else text
