"""What any kind of file gives: a table and, unless the table holds them, an array of inputs."""

import math
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.core.machine import memory_bytes
from fedcl.data.catalog import Split
from fedcl.data.own.tables import Table
from fedcl.data.store import data_folder

SPLIT_NAMES: dict[Split, tuple[str, ...]] = {
    "train": ("train", "training"),
    "test": ("test", "testing"),
    "validation": ("val", "valid", "validation", "dev"),
}
"""What the folder or the key of each split may be called."""


@dataclass(frozen=True)
class Content:
    """The rows of one file, and the SHA-256 by which a change to them is noticed."""

    table: Table
    sha: str
    array: NDArray[Any] | None = None
    label: str | None = None
    """The label column, where the kind of file says which it is."""
    test: "Content | None" = None
    """The test rows, where they came with it."""
    validation: "Content | None" = None


def find_splits(names: Collection[str], validation: bool = True) -> dict[str, str]:
    """By split, which of these folders or keys holds it. Without a test split, `val` is that."""
    spellings = SPLIT_NAMES if validation else {"train": ("train",), "test": ("test",)}
    found: dict[str, str] = {
        split: name for split, spelled in spellings.items() for name in spelled if name in names
    }
    if "test" not in found and "validation" in found:
        found["test"] = found.pop("validation")
    return found if "train" in found else {}


def is_large(size: int) -> bool:
    """Whether an array of so many bytes stays on the disk."""
    return size > min(memory_bytes() // 8, 1 << 28)


def collect(rows: Iterable[NDArray[Any]], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """The rows as one array, which is a mapped temporary file if it is large."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if is_large(size):
        return spool((row.astype(dtype).tobytes() for row in rows), shape, dtype)
    array = np.empty(shape, dtype)
    for at, row in enumerate(rows):
        array[at] = row
    return array


def spool(chunks: Iterable[bytes], shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Writes the chunks to a temporary file, and returns that as a memory-mapped array."""
    # Not the system's folder for temporary files, which is often held in memory.
    folder = data_folder("unpacked")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.writelines(chunks)
            file.flush()
            return np.memmap(file, dtype, "r", shape=shape)
    except OSError as error:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        raise InputError(
            f"cannot unpack {size / 1e9:,.1f} GB into {folder}: {error.strerror}. Set FEDCL_DATA "
            "to a folder that has room."
        ) from None


def as_inputs(array: NDArray[Any], origin: str) -> NDArray[Any]:
    """A view in which images are [rows, channels, height, width]."""
    if array.dtype.kind not in "biuf" or not 0 < array.ndim <= 8 or 0 in array.shape[1:]:
        raise InputError(
            f"{origin}: inputs must be rows of numbers, not {array.dtype} of shape {array.shape}"
        )
    if array.ndim == 1 or (array.ndim == 3 and array.dtype == np.uint8):
        return array[:, None]
    if array.ndim == 4 and array.shape[3] in (1, 3) and array.shape[1] > 4:
        return array.transpose(0, 3, 1, 2)
    return array
