"""Opens a path as whatever it is."""

import glob
import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from fedcl.core.errors import InputError, suggest
from fedcl.data.naming import column_key, in_sequence
from fedcl.data.own import images, mask_folders
from fedcl.data.own.arrays import read_npz
from fedcl.data.own.content import Content
from fedcl.data.own.objects import read_object
from fedcl.data.own.options import FILE, FileOptions, is_reference
from fedcl.data.own.tables import Table, read_table

_OTHER_FORMATS = (
    ".pkl",
    ".pickle",
    ".pt",
    ".pth",
    ".npy",
    ".h5",
    ".feather",
    ".arrow",
    ".zip",
    ".bz2",
    ".xz",
    ".zst",
)
_TABLES = {".csv", ".tsv", ".parquet", ".xlsx", ".xls", ".ods", ".jsonl", ".ndjson"}
_log = logging.getLogger(__name__)


def table_files(path: Path, beside_images: bool = False) -> list[Path]:
    """The files of a glob, or of a folder of tables, in order. Empty for any other path.

    A folder that holds an image is one of images, unless tables may lie `beside_images`.
    """
    if path.is_dir():
        inside = [p for p in path.iterdir() if not p.name.startswith((".", "~$", "__MACOSX"))]
        if not beside_images and any(p.suffix.lower() in images.SUFFIXES for p in path.rglob("*")):
            return []
        found = [p for p in inside if _TABLES.intersection(map(str.lower, p.suffixes[-2:]))]
    elif not os.path.lexists(path) and glob.has_magic(str(path)):
        # The folders above the pattern are real ones, even if they have brackets in their names.
        root = next(folder for folder in path.parents if folder.is_dir())
        found = [p for p in root.glob(str(path.relative_to(root))) if p.name[0] not in ".~"]
    else:
        return []
    return sorted(filter(Path.is_file, found), key=lambda file: in_sequence(str(file)))


def file_stem(path: Path) -> str:
    """A file's name without its format: `north` for `north.csv.gz`."""
    return Path(path.name.removesuffix(".gz")).stem


def read_path(
    path: Path,
    options: FileOptions,
    wanted: Collection[str],
    shape: tuple[int, ...] | None = None,
    *,
    labelled: bool = True,
    key: str = "data.path",
    val_folder: bool = True,
    deep: bool | None = None,
) -> Content:
    """Reads a table, an `.npz`, images or a `module:name`, whichever the path is.

    `wanted` are names that the header should have, and images are resized to `shape`. Errors that
    name no scenario key get `key`. `val_folder` says whether a folder `val` of images is a split,
    and `deep` whether images keep 16 bits.
    """
    try:
        if is_reference(path):
            return read_object(path, options, val_folder)
        if files := table_files(path):
            return _read_files(files, options, wanted, key)
        if path.is_dir() and mask_folders.names_masks(options):
            if labelled:
                return mask_folders.read_folder(path, options, shape, deep)
            label = str(options.one_label)
            return images.read_images(
                path,
                options,
                shape,
                labelled=False,
                deep=deep,
                wanted=lambda file: not mask_folders.is_mask(file, path, label),
            )
        if path.is_dir() or (path.exists() and path.suffix.lower() in images.SUFFIXES):
            return images.read_images(
                path, options, shape, labelled=labelled, val_folder=val_folder, deep=deep
            )
        check_file(path)
        return _read_file(path, options, wanted)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", key) from None
    except InputError as error:
        if error.key:
            raise
        raise InputError(error.message, key) from error.__cause__


def check_file(path: Path) -> None:
    """Raise InputError unless the path is a file, in a format that may be read."""
    if not path.exists():
        nearby = [p.name for p in path.parent.glob("*")][:50]
        raise InputError(f"there is no {path}. {suggest(path.name, nearby)}")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS:
        raise InputError(
            f"{path}: {suffix} files are not read. Use CSV, TSV, JSON Lines, Parquet, xlsx, .npz, "
            "a folder of images, or a module:name that returns the data."
        )


def check_stems(files: list[Path], options: FileOptions) -> None:
    """Raise InputError if files name a client or a task, and two have one name."""
    stems = Counter(map(file_stem, files))
    if FILE in options.roles().values() and max(stems.values()) > 1:
        raise InputError(f"several files are called '{stems.most_common(1)[0][0]}'", "data.client")


def file_sha(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def joint_sha(files: list[Path], contents: list[Content]) -> str:
    """One SHA-256 for several files."""
    named = [f"{file.name} {content.sha}" for file, content in zip(files, contents, strict=True)]
    return hashlib.sha256(json.dumps(named).encode()).hexdigest()


def with_file_name(table: Table, path: Path, options: FileOptions) -> Table:
    """The table with a column `file`, if the scenario uses one and the table has none."""
    if FILE not in options.roles().values() or table.find(FILE):
        return table
    name = pa.chunked_array([pa.repeat(file_stem(path), table.rows)])
    return replace(table, columns=table.columns | {FILE: name}, named_by_file=True)


def _read_file(path: Path, options: FileOptions, wanted: Collection[str]) -> Content:
    sha = file_sha(path)
    wanted = [*wanted, *options.rename]
    if path.suffix.lower() == ".npz":
        table, array = read_npz(path, wanted)
        return Content(table.renamed(options.scenario_name), sha, array)
    form = options.model_dump(include={"separator", "encoding", "sheet", "header"})
    table = read_table(path, wanted, **form).renamed(options.scenario_name)
    return Content(with_file_name(table, path, options), sha)


def _read_files(
    files: list[Path], options: FileOptions, wanted: Collection[str], key: str
) -> Content:
    """Several tables as one. Each must have every column that is used.

    Unless the inputs are listed, they are the first file's. Where each file is a client's, none
    comes first, and so all must have the same.
    """
    for file in files:
        check_file(file)
    contents = [_read_file(file, options, wanted) for file in files]
    if any(content.array is not None for content in contents):
        raise InputError(f"{files[0]}: only tables can be joined, not arrays")
    check_stems(files, options)
    tables = [content.table for content in contents]
    needed = {*map(column_key, wanted)}
    ignored = {*map(column_key, options.ignore)}
    if options.features is None:
        for table in tables if options.client == FILE else tables[:1]:
            needed |= {*map(column_key, table.columns)} - ignored
    # Each name, with the first table that has it.
    later = {name: table for table in reversed(tables[1:]) for name in table.columns}
    for name, table in later.items():
        if column_key(name) in needed:
            tables[0].need(name, key)
        elif options.features is None and not (tables[0].find(name) or column_key(name) in ignored):
            note = "%s: column '%s' is left out, because %s lacks it."
            _log.warning(note, table.origin, name, tables[0].origin)
    optional = [name for name in tables[0].columns if column_key(name) not in needed]
    return Content(tables[0].then(tables[1:], optional, key), joint_sha(files, contents))
