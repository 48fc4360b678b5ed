"""NumPy's `.npz` files. Nothing in them is unpickled."""

import math
import struct
import zipfile
import zlib
from collections.abc import Collection
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.lib import format as npy
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.naming import column_key
from fedcl.data.own.content import as_inputs, is_large, spool
from fedcl.data.own.tables import Table, array_column, numbered

_DAMAGE = (zipfile.BadZipFile, zlib.error, ValueError, EOFError, TokenError, RuntimeError)


def read_npz(
    path: Path, wanted: Collection[str], by_row: bool = False
) -> tuple[Table, NDArray[Any]]:
    """The array `x`, and the `wanted` arrays as columns beside it.

    `by_row` lets no row's bytes stop the others from being read.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = {m.filename.removesuffix(".npy"): m for m in archive.infolist()}
            inputs = next((name for name in members if column_key(name) == "x"), None)
            if inputs is None:
                hint = suggest("x", members)
                raise InputError(f"{path} has no array 'x' with the inputs. {hint}")
            array = as_inputs(_read(path, archive, members[inputs]), str(path))
            keys = set(map(column_key, wanted))
            columns = {}
            for name in members.keys() - {inputs}:
                columns[name] = pa.chunked_array([pa.nulls(len(array))])
                if column_key(name) in keys:
                    values = _read(path, archive, members[name])
                    what = f"{path}: array '{name}'"
                    columns[name] = _column(values, len(array), what, by_row)
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(f"{path} cannot be read as an .npz: {error}") from None
    place = numbered(str(path), range(len(array)), "index")
    return Table(str(path), columns, len(array), place), array


def _read(path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> NDArray[Any]:
    with archive.open(member) as file:
        old = npy.read_magic(file) == (1, 0)
        shape, fortran, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(
            file
        )
        if dtype.hasobject:
            raise InputError(
                f"{path}: '{member.filename}' holds Python objects, which only pickle could read. "
                "Save it as numbers, or as text with .astype(str)."
            )
        size = math.prod(shape) * dtype.itemsize
        stored = shape[::-1] if fortran else shape
        if file.tell() + size != member.file_size:
            raise ValueError(f"'{member.filename}' is not as long as its shape says")
        if not is_large(size):
            array = np.frombuffer(bytearray(file.read()), dtype).reshape(stored)
        elif member.compress_type == zipfile.ZIP_STORED:
            array = np.memmap(path, dtype, "r", _start(path, member) + file.tell(), stored)
        else:
            array = spool(iter(lambda: file.read(1 << 22), b""), stored, dtype)
    return array.T if fortran else array


def _start(path: Path, member: zipfile.ZipInfo) -> int:
    """Where a member's bytes begin: after its local header, whose end gives two lengths."""
    with path.open("rb") as file:
        file.seek(member.header_offset + 26)
        return member.header_offset + 30 + int(sum(struct.unpack("<HH", file.read(4))))


def _column(values: NDArray[Any], rows: int, what: str, by_row: bool) -> pa.ChunkedArray:
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    holds_arrays = values.ndim > 1 and all(values.shape[1:]) and values.dtype.kind in "biuf"
    if holds_arrays and len(values) == rows:
        return array_column(values)
    if values.shape != (rows,):
        raise InputError(
            f"{what} has the shape {values.shape}, and needs one value for each of {rows:,} rows"
        )
    if values.dtype.kind == "S":
        values = np.char.decode(values, "utf-8", "replace" if by_row else "strict")
    if values.dtype.kind not in "biuf":
        values = values.astype(str)
    return pa.chunked_array([values.astype(values.dtype.newbyteorder("="))])
