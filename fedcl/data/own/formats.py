"""Opens a path as whatever it is."""

import hashlib
from collections.abc import Collection
from pathlib import Path

from fedcl.core.errors import InputError, suggest
from fedcl.data.own import images
from fedcl.data.own.arrays import read_npz
from fedcl.data.own.content import Content
from fedcl.data.own.objects import read_object
from fedcl.data.own.options import FileOptions, is_reference
from fedcl.data.own.tables import read_table

_OTHER_FORMATS = (
    ".pkl", ".pickle", ".pt", ".pth", ".npy", ".json", ".jsonl", ".h5", ".feather", ".arrow",
    ".zip", ".bz2", ".xz", ".zst",
)  # fmt: skip


def read_path(
    path: Path,
    options: FileOptions,
    wanted: Collection[str],
    shape: tuple[int, ...] | None = None,
    labelled: bool = True,
    key: str = "data.path",
) -> Content:
    """Reads a table, an `.npz`, images or a `module:name`, whichever the path is.

    `wanted` are names that the header should have, and images are resized to `shape`. Errors that
    name no scenario key get `key`.
    """
    try:
        if is_reference(path):
            return read_object(path, options)
        if not path.exists():
            nearby = [p.name for p in path.parent.glob("*")][:50]
            raise InputError(f"there is no {path}. {suggest(path.name, nearby)}")
        if path.is_dir() or path.suffix.lower() in images.SUFFIXES:
            return images.read_images(path, options, shape, labelled)
        if not path.is_file():
            raise InputError(f"{path} is not a regular file")
        return _read_file(path, options, wanted)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", key) from None
    except InputError as error:
        if error.key:
            raise
        raise InputError(error.message, key) from error.__cause__


def _read_file(path: Path, options: FileOptions, wanted: Collection[str]) -> Content:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {suffix} files are not read. Use CSV, TSV, Parquet, xlsx, .npz, a folder of "
            "images, or a module:name that returns the data."
        )
    with path.open("rb") as file:
        sha = hashlib.file_digest(file, "sha256").hexdigest()
    if suffix == ".npz":
        table, array = read_npz(path, wanted)
        return Content(table, sha, array)
    table = read_table(
        path, wanted, separator=options.separator, encoding=options.encoding, sheet=options.sheet
    )
    return Content(table, sha)
