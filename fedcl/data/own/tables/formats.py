"""Opens a table in whichever format it has."""

import gzip
import json
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from fedcl.core.errors import InputError
from fedcl.core.machine import memory_bytes
from fedcl.data.own.tables.delimited import as_utf8, read_delimited
from fedcl.data.own.tables.header import name_columns, trim
from fedcl.data.own.tables.table import Table
from fedcl.data.own.tables.workbook import read_workbook

JSON = frozenset({".json", ".jsonl", ".ndjson"})
_TEXT_GROWTH = 4
"""The memory that reading a text table takes, as a multiple of its length."""


def read_table(
    path: Path,
    wanted: Collection[str],
    *,
    separator: str | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    header: bool | None = None,
) -> Table:
    """Reads CSV, JSON Lines, Parquet or a workbook. `wanted` are names that the header should have.

    An `OSError` is left to the caller. An `InputError` has a key only where an option would settle
    it.
    """
    match format_of(path):
        case "parquet":
            return read_parquet(path)
        case "workbook":
            return read_workbook(path, sheet, wanted, header)
        case "json":
            return _read_json(str(path), as_utf8(str(path), read_bytes(path), encoding))
    return read_delimited(
        str(path), read_bytes(path), wanted, separator=separator, encoding=encoding, header=header
    )


def format_of(path: Path) -> Literal["parquet", "workbook", "json", "delimited"]:
    """A table's format, from its first bytes and its name."""
    start = _first_bytes(path)
    suffix = path.suffix.lower()
    if start == b"PAR1" or suffix == ".parquet":
        return "parquet"
    if start in (b"\xd0\xcf\x11\xe0", b"PK\x03\x04") or suffix == ".xlsx":
        return "workbook"
    return "json" if JSON.intersection(map(str.lower, path.suffixes[-2:])) else "delimited"


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def read_bytes(path: Path) -> bytes:
    """The content of a text file, which may be gzipped."""
    start = _first_bytes(path)
    most = memory_bytes() // _TEXT_GROWTH
    size = path.stat().st_size
    content = bytearray()
    if size <= most and not start.startswith(b"\x1f\x8b"):
        return path.read_bytes()
    if size <= most:
        try:
            with gzip.open(path) as file:
                while len(content) <= most and (chunk := file.read(1 << 24)):
                    content += chunk
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be decompressed: {error}") from None
        if (size := len(content)) <= most:
            return bytes(content)
    raise InputError(
        f"reading {path} would take {size * _TEXT_GROWTH / 1e9:,.1f} GB or more, and there are "
        f"{memory_bytes() / 1e9:,.1f}. Save it as an .npz, which is mapped and not loaded."
    )


def _read_json(origin: str, content: bytes) -> Table:
    """An object for each row: one to a line, or all in a list."""
    from pyarrow import json as arrow_json

    try:
        if content.lstrip().startswith(b"["):
            content = "\n".join(map(json.dumps, json.loads(content))).encode()
        table = arrow_json.read_json(pa.BufferReader(content))
    except (pa.ArrowException, ValueError, RecursionError) as error:
        raise InputError(f"{origin} cannot be read as JSON Lines: {error}"[:400]) from None
    names = name_columns(origin, table.column_names, 1)
    return trim(origin, names, table.columns, np.arange(len(table)) + 1)


def read_parquet(path: Path) -> Table:
    """Reads a Parquet file, whose columns have the types that it gives them."""
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
        table.validate(full=True)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}") from None
    table = table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
    columns = list(map(_plain, table.columns))
    names = name_columns(str(path), table.column_names, 0)
    return trim(str(path), names, columns, np.arange(len(table)) + 1)


def _plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if "binary" in str(column.type):  # Older writers store text as bytes.
        with suppress(pa.ArrowException):
            return column.cast(pa.string())
    return column
