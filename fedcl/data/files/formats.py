"""Opens a path as whatever it is."""

import gzip
import hashlib
import os
import re
import zipfile
import zlib
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from fedcl.core.errors import InputError, suggest
from fedcl.core.machine import memory_bytes
from fedcl.data.files import images
from fedcl.data.files.arrays import read_npz
from fedcl.data.files.content import Content
from fedcl.data.files.delimited import read_delimited
from fedcl.data.files.objects import read_object
from fedcl.data.files.options import FileOptions
from fedcl.data.files.sheets import trim
from fedcl.data.files.table import Table, name_columns
from fedcl.data.files.workbook import read_workbook

_OTHER_FORMATS = (".pkl", ".pickle", ".pt", ".pth", ".npy", ".json", ".jsonl", ".h5", ".zip")
_TEXT_GROWTH = 4
"""The memory that reading a text table takes, as a multiple of its length."""


def read_path(
    path: Path,
    options: FileOptions,
    wanted: Collection[str],
    shape: tuple[int, ...] | None = None,
    labelled: bool = True,
    key: str = "data.path",
) -> Content:
    """`wanted` are names that the header should have. Images are brought to `shape`."""
    try:
        if not os.path.lexists(path) and re.fullmatch(r"[\w.-]+:\w+", path.name):
            return read_object(path, options)
        if not path.exists():
            nearby = [p.name for p in path.parent.glob("*")][:50]
            raise InputError(f"there is no {path}. {suggest(path.name, nearby)}", "data.path")
        if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
            return images.read_images(path, options, shape, labelled)
        if not path.is_file():
            raise InputError(f"{path} is not a regular file", "data.path")
        return _read_file(path, options, wanted)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", key) from None
    except InputError as error:
        if error.key != "data.path":
            raise
        raise InputError(error.message, key) from error.__cause__


def _read_file(path: Path, options: FileOptions, wanted: Collection[str]) -> Content:
    with path.open("rb") as file:
        start, suffix = file.read(4), path.suffix.lower()
        file.seek(0)
        sha = hashlib.file_digest(file, "sha256").hexdigest()
    if suffix == ".npz":
        table, array = read_npz(path, wanted)
        return Content(table, sha, array)
    if start == b"PAR1" or suffix == ".parquet":
        return Content(_read_parquet(path), sha)
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {suffix} files are not read. Use CSV, TSV, Parquet, xlsx, .npz, a folder of "
            "images, or a module:name that returns the data.",
            "data.path",
        )
    if start == b"\xd0\xcf\x11\xe0" or suffix == ".xlsx" or zipfile.is_zipfile(path):
        return Content(read_workbook(path, options.sheet, wanted), sha)
    return Content(read_delimited(str(path), _read_text(path, start), options, wanted), sha)


def _read_text(path: Path, start: bytes) -> bytes:
    most = memory_bytes() // _TEXT_GROWTH
    size, content = path.stat().st_size, bytearray()
    if size <= most and not start.startswith(b"\x1f\x8b"):
        return path.read_bytes()
    if size <= most:
        try:
            with gzip.open(path) as file:
                while len(content) <= most and (chunk := file.read(1 << 24)):
                    content += chunk
        except (EOFError, zlib.error) as error:
            raise InputError(f"{path} cannot be decompressed: {error}", "data.path") from None
        if (size := len(content)) <= most:
            return bytes(content)
    raise InputError(
        f"reading {path} would take {size * _TEXT_GROWTH / 1e9:,.1f} GB or more, and there are "
        f"{memory_bytes() / 1e9:,.1f}. Save it as an .npz, which is mapped and not loaded.",
        "data.path",
    )


def _read_parquet(path: Path) -> Table:
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            table = parquet.ParquetFile(file).read()
        table.validate(full=True)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"{path} cannot be read as Parquet: {error}", "data.path") from None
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
