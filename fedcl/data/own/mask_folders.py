"""Folders of images with a mask for each.

The masks lie in folders that `data.label` names, or have that name at the end of their own. With
`label: mask`, `masks/7.png` and `images/7_mask.png` are both the mask of `images/7.jpg`. The other
folders on the way to a mask are the columns folder1, folder2 and so on, or say its split.
"""

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedcl.core.errors import InputError
from fedcl.data.catalog import Split
from fedcl.data.naming import column_key
from fedcl.data.own import images
from fedcl.data.own.content import SPLIT_NAMES, Content, collect
from fedcl.data.own.masks import IGNORED
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table, array_column

_SPLITS = {name: split for split, names in SPLIT_NAMES.items() for name in names}
_log = logging.getLogger(__name__)

_Place = tuple[tuple[str, ...], str]
"""A file's folders, and its name without the format."""


@dataclass(frozen=True)
class Pair:
    """An image and its mask."""

    image: Path
    mask: Path
    folders: tuple[str, ...]
    """Those above the mask, without its own folder and that of its split."""


def names_masks(options: FileOptions) -> bool:
    """Whether the label of a folder of images is no level of its folders."""
    label = options.one_label
    return label is not None and not re.fullmatch(r"folder\d+", column_key(label))


def is_mask(path: Path, root: Path, label: str) -> bool:
    """Whether a file under `root` is a mask, if masks go by this name."""
    return _as_mask(_place(path, root), label) is not None


def find_pairs(root: Path, label: str, strict: bool = True) -> dict[Split, list[Pair]]:
    """By split, the images with their masks. Unless `strict`, one without the other is left out."""
    files = [path for path in images.walk(root) if path.suffix.lower() in images.SUFFIXES]
    places = {path: _as_mask(_place(path, root), label) for path in files}
    masks = {place: path for path, place in places.items() if place}
    if strict and not masks:
        raise InputError(
            f"{root} has no masks: no folder is called '{label}', and no file's name ends in "
            f"_{label}. For a class in each folder, leave this out.",
            "data.label",
        )
    pairs: dict[Split, list[Pair]] = {"train": []}
    alone = []
    for image in (path for path, place in places.items() if not place):
        folders, stem = _place(image, root)
        # An image may lie in a folder of its own, as its mask does.
        shorter = (folders[:at] + folders[at + 1 :] for at in reversed(range(len(folders))))
        found = next((each for each in (folders, *shorter) if (each, stem) in masks), None)
        if found is None:
            alone.append(f"{image} has no mask")
            continue
        splits = [_SPLITS[name.lower()] for name in found if name.lower() in _SPLITS]
        others = tuple(name for name in found if name.lower() not in _SPLITS)
        pair = Pair(image, masks[found, stem], others)
        pairs.setdefault(splits[0] if splits else "train", []).append(pair)
    paired = {pair.mask for some in pairs.values() for pair in some}
    alone += [f"{path} has no image" for path, at in places.items() if at and path not in paired]
    if alone and strict:
        raise InputError(f"{alone[0]}. Give the two one name, or remove it.", "data.label")
    if alone:
        _log.warning("%s, so it is left out (%d such files).", alone[0], len(alone))
    if "validation" in pairs and "test" not in pairs:
        pairs["test"] = pairs.pop("validation")
    return pairs


def read_folder(
    root: Path, options: FileOptions, shape: tuple[int, ...] | None, deep: bool | None
) -> Content:
    """Reads the images and their masks. `images.read_images` explains the arguments."""
    assert options.one_label is not None
    pairs = find_pairs(root, options.one_label)
    if not pairs["train"]:  # A folder that has one split alone, as for `fedcl evaluate`.
        pairs = {"train": [pair for some in pairs.values() for pair in some]}
    paths = [pair.image for pair in pairs["train"]]
    shape = shape or images.usual_shape(paths, options.image_size)
    if deep is None:
        deep = not options.binarize and any(map(images.has_16_bits, paths))
    read = {split: read_pairs(root, some, options, shape, deep) for split, some in pairs.items()}
    return replace(read["train"], test=read.get("test"), validation=read.get("validation"))


def read_pairs(
    root: Path, pairs: list[Pair], options: FileOptions, shape: tuple[int, ...], deep: bool
) -> Content:
    """Under `data.public` no file may stop the others, so all pixels of a bad pair are ignored."""
    sha = images.begin_sha([pair.image.relative_to(root).parts for pair in pairs])
    masks = np.full((len(pairs), *shape[1:]), IGNORED, np.int32)

    def pixels_of(at: int, pair: Pair) -> NDArray[Any]:
        try:
            pixels = images.decode(pair.image, shape, deep=deep)
            masks[at] = _decode(pair, shape[1:])
        except InputError as error:
            if not options.public:
                raise
            _log.warning("A row is left out: %s", error.message)
            return np.zeros(shape, np.uint8)
        sha.update(pixels.tobytes() + masks[at].tobytes())
        return pixels

    rows = map(pixels_of, range(len(pairs)), pairs)
    array = collect(rows, (len(pairs), *shape), np.float32 if deep else np.uint8)
    depth = max((len(pair.folders) for pair in pairs), default=0)
    columns = {str(options.one_label): array_column(masks)}
    for level in range(depth):
        names = ["".join(pair.folders[level : level + 1]) for pair in pairs]
        columns[f"folder{level + 1}"] = pa.chunked_array([list(map(images.printable, names))])
    table = Table(str(root), columns, len(pairs), lambda row: str(pairs[row].mask))
    return Content(table, sha.hexdigest(), array)


def _place(path: Path, root: Path) -> _Place:
    return path.relative_to(root).parts[:-1], path.stem.casefold()


def _as_mask(place: _Place, label: str) -> _Place | None:
    """A mask's place without the `label` in it, or None for an image."""
    name = re.escape(label.casefold().removesuffix("s")) + "s?"
    folders = tuple(folder for folder in place[0] if not re.fullmatch(name, folder.casefold()))
    stem = re.sub(f"[ _.-]{name}$", "", place[1])
    return None if (folders, stem) == place else (folders, stem)


def _decode(pair: Pair, size: tuple[int, ...]) -> NDArray[Any]:
    """A palette's places are classes, and so are shades of grey. A colour's is 0xRRGGBB."""
    with images.opened(pair.image) as image:
        image_size = ImageOps.exif_transpose(image).size
    with images.opened(pair.mask) as stored:
        is_lossy = stored.format == "JPEG"
        mask = ImageOps.exif_transpose(stored)
        mask_size = mask.size
        mask = mask.resize((size[1], size[0]), Image.Resampling.NEAREST)
    if is_lossy:
        cause = f"{pair.mask} is a JPEG, which blurs classes into each other. Save masks as PNG."
        raise InputError(cause, "data.label")
    if mask_size != image_size:
        sizes = (f"{width} x {height}" for width, height in (mask_size, image_size))
        cause = "{} is {}, and its image is {}".format(pair.mask, *sizes)
        raise InputError(cause, "data.label")
    if mask.mode == "P" or mask.mode.startswith("I"):
        return np.asarray(mask)
    red, green, blue = np.asarray(mask.convert("RGB"), np.int32).transpose(2, 0, 1)
    is_grey = (red == green) & (green == blue)
    classes: NDArray[Any] = np.where(is_grey, red, red << 16 | green << 8 | blue)
    return classes
