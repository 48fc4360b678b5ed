"""Opens a path as what the scenario declares it to be, one file after another."""

import logging
import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.catalog import Split
from fedcl.data.naming import column_key
from fedcl.data.own import formats, images, mask_folders
from fedcl.data.own.arrays import read_npz
from fedcl.data.own.by_row.tables import read_table
from fedcl.data.own.content import SPLIT_NAMES, Content, collect
from fedcl.data.own.objects import read_object
from fedcl.data.own.options import FILE, FileOptions, is_reference
from fedcl.data.own.tables import Table

_log = logging.getLogger(__name__)


def read_splits(path: Path, needed: Collection[str], options: FileOptions) -> "Opened":
    """The rows at a path. `needed` are the columns that a table's header must have."""
    assert options.public is not None
    if is_reference(path):
        whole = read_object(path, options)
        given: dict[Split, Content | None] = {
            "train": whole,
            "test": whole.test,
            "validation": whole.validation,
        }
        return Opened([(split, part) for split, part in given.items() if part], whole.sha)
    if options.public.shape and path.is_dir() and options.public.masks:
        pairs = mask_folders.find_pairs(path, str(options.one_label), strict=False)
        parts = [
            (split, mask_folders.read_pairs(path, some, options, options.public.shape, deep=False))
            for split, some in pairs.items()
        ]
        return Opened(parts, parts[0][1].sha)
    if options.public.shape and path.is_dir():
        return _read_images(path, options.public.shape, options)
    if files := formats.table_files(path, beside_images=True):
        formats.check_stems(files, options)
        contents = [_read_file(file, needed, options) for file in files]
        return Opened([("train", part) for part in contents], formats.joint_sha(files, contents))
    formats.check_file(path)
    content = _read_file(path, needed, options)
    return Opened([("train", content)], content.sha)


@dataclass(frozen=True)
class Opened:
    """The rows at a path, in parts that each have one form and belong to one split."""

    parts: list[tuple[Split, Content]]
    sha: str


def _read_file(path: Path, needed: Collection[str], options: FileOptions) -> Content:
    sha = formats.file_sha(path)
    if path.suffix.lower() == ".npz":
        wanted = [*needed, *options.roles().values(), *(options.time or ()), "label", "y"]
        table, array = read_npz(path, [*wanted, *options.rename], by_row=True)
        return Content(table.renamed(options.scenario_name), sha, array)
    table = read_table(path, [name for name in needed if name != FILE], options)
    return Content(formats.with_file_name(table, path, options), sha)


def _read_images(root: Path, shape: tuple[int, ...], options: FileOptions) -> Opened:
    """The scenario says how many folders lie above an image, by those that it names."""
    if shape[0] not in (1, 3):
        raise InputError("images have 1 or 3 channels", "data.public.shape")
    named = (re.fullmatch(r"folder(\d\d?)", column_key(name)) for name in options.roles().values())
    levels = {int(found[1]) for found in named if found}
    label_level = min(set(range(1, len(levels) + 2)) - levels)
    depth = max(levels if options.label else {*levels, label_level}, default=0)
    splits = {name: split for split, names in SPLIT_NAMES.items() for name in names}
    paths: dict[Split, list[Path]] = {"train": []}
    stray = []
    for path in images.walk(root):
        folders = path.relative_to(root).parts[:-1]
        split = splits.get(folders[0].lower()) if len(folders) == depth + 1 else None
        if path.suffix.lower() in images.SUFFIXES and (split or len(folders) == depth):
            paths.setdefault(split or "train", []).append(path)
        else:
            stray.append(path)
    if stray:
        note = "%s: %d files are left out, as no images or in no class's folder, such as %s."
        _log.warning(note, root, len(stray), stray[0])
    if "validation" in paths and "test" not in paths:
        paths["test"] = paths.pop("validation")
    parts = [
        (split, replace(_decode(root, found, depth, shape, options), label=f"folder{label_level}"))
        for split, found in paths.items()
    ]
    return Opened(parts, parts[0][1].sha)


def _decode(
    root: Path, paths: list[Path], depth: int, shape: tuple[int, ...], options: FileOptions
) -> Content:
    """An image that cannot be read is in no folder, and so is left out as a row without a label."""
    sha = images.begin_sha([path.parts[len(path.parts) - depth - 1 :] for path in paths])
    broken = set()
    preprocessing = images.encoders_preprocessing(options)

    def pixels(path: Path) -> NDArray[Any]:
        try:
            found = images.decode(path, shape, preprocessing)
        except Exception as error:  # Pillow's decoders raise many kinds.
            _log.warning("%s is left out: %s", path, error)
            broken.add(path)
            return np.zeros(shape, np.uint8)
        sha.update(found.tobytes())
        return found

    array = collect(map(pixels, paths), (len(paths), *shape), np.uint8)
    columns = {}
    for level in range(depth):
        folders = [
            "" if p in broken else images.printable(p.parts[level - depth - 1]) for p in paths
        ]
        columns[f"folder{level + 1}"] = pa.chunked_array([folders], pa.string())
    table = Table(str(root), columns, len(paths), lambda row: str(paths[row]))
    return Content(table, sha.hexdigest(), array)
