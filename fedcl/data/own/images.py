"""Folders of images. The folders on the way to an image are its columns: folder1, folder2, ..."""

import hashlib
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from fedcl.core.errors import InputError
from fedcl.data.encoder.images import Preprocessing
from fedcl.data.naming import column_key, in_sequence, tidy
from fedcl.data.own.content import Content, collect, find_splits
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".pgm", ".ppm")
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_DEEP_WHITE = 65535
_log = logging.getLogger(__name__)


def read_images(
    root: Path,
    options: FileOptions,
    shape: tuple[int, ...] | None,
    *,
    labelled: bool,
    val_folder: bool = True,
    deep: bool | None = None,
    wanted: Callable[[Path], bool] = lambda path: True,
) -> Content:
    """Reads a folder of images. `shape` is that of images read before, which these must match.

    Top folders `train`, `val` and `test` are the splits. Without `test`, `val` takes its place.
    `deep` pixels are floats between 0 and 1, and others are bytes. By default they are deep if an
    image has 16 bits. Of a folder's files, only the `wanted` ones are read.
    """
    if shape is not None and (len(shape) != 3 or shape[0] not in (1, 3)):
        raise InputError(f"{root} holds images, and the inputs must have the shape {shape}", "data")
    inside = {p.name.lower(): p for p in _entries(root) if p.is_dir()} if root.is_dir() else {}
    names = find_splits(inside, val_folder)
    if labelled and len(names) > 1:
        for name in inside.keys() - set(names.values()):
            _log.warning("%s is left out, as it is none of the splits.", inside[name])
        train = read_images(
            inside[names.pop("train")], options, shape, labelled=labelled, deep=deep
        )
        assert train.array is not None
        shape = train.array.shape[1:]
        deep = train.array.dtype != np.uint8
        held = {
            split: read_images(inside[n], options, shape, labelled=True, deep=deep)
            for split, n in names.items()
        }
        return replace(train, test=held["test"], validation=held.get("validation"))
    paths = _find(root, labelled, wanted) if root.is_dir() else [root]
    preprocessing = encoders_preprocessing(options)
    if shape is None and preprocessing and options.image_size is None:
        shape = 3, preprocessing.resized_side, preprocessing.resized_side
    shape = shape or usual_shape(paths, options.image_size)
    if deep is None:
        deep = not options.binarize and any(map(has_16_bits, paths))
    places = [path.relative_to(root).parts for path in paths]
    depth = min(map(len, places)) - 1
    columns = {
        f"folder{level + 1}": pa.chunked_array([[printable(parts[level]) for parts in places]])
        for level in range(depth)
    }
    table = Table(str(root), columns, len(paths), lambda row: str(paths[row]))
    free = columns.keys() - set(map(column_key, options.roles().values()))
    if labelled and not (options.label or options.answers) and len(free) != 1:
        raise InputError(
            f"{paths[0]}: which folder names its class? Put each class in a folder of its own. "
            f"The folders from {root} down are the columns folder1, folder2 and so on.",
            "data.label",
        )
    sha = begin_sha(places)

    def pixels_of(path: Path) -> NDArray[Any]:
        pixels = decode(path, shape, preprocessing, deep)
        sha.update(pixels.tobytes())
        return pixels

    array = collect(map(pixels_of, paths), (len(paths), *shape), np.float32 if deep else np.uint8)
    return Content(table, sha.hexdigest(), array, min(free, default=None))


def encoders_preprocessing(options: FileOptions) -> Preprocessing | None:
    """The preprocessing of the encoder that decides how photos are resized, if there is one."""
    if options.encoder is None or not options.encodes_rows or options.encoder.recipe == 1:
        return None
    return options.encoder.preprocessing()


def printable(name: str) -> str:
    """A file's name as text, even if its bytes are no Unicode."""
    return os.fsencode(name).decode(errors="backslashreplace")


def begin_sha(places: list[tuple[str, ...]]) -> "hashlib._Hash":
    """A hash of where the images lie, to which their pixels are then added."""
    return hashlib.sha256(tidy(repr(places)).encode())


def walk(root: Path) -> Iterator[Path]:
    """The visible files under a folder, in order."""
    return _walk(root, frozenset([root.resolve()]))


def _entries(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if not p.name.startswith((".", "__MACOSX", "@eaDir")))
    return sorted(visible, key=lambda path: in_sequence(tidy(path.name)))


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    for path in _entries(folder):
        if not path.is_dir():
            yield path
        elif path.resolve() not in above:  # A link may lead back up.
            yield from _walk(path, above | {path.resolve()})


def _find(root: Path, labelled: bool, wanted: Callable[[Path], bool]) -> list[Path]:
    files = list(filter(wanted, walk(root)))
    paths = [path for path in files if path.suffix.lower() in SUFFIXES]
    if not paths:
        raise InputError(f"{root} holds no images ({', '.join(SUFFIXES)})")
    [(depth, _)] = Counter(len(path.parts) for path in paths).most_common(1)
    if labelled:
        if deeper := [path for path in paths if len(path.parts) > depth]:
            cause = f"{deeper[0]} lies deeper than the other images, so its class is not clear"
            raise InputError(cause)
        paths = [path for path in paths if len(path.parts) == depth]
    if stray := sorted(set(files) - set(paths)):
        note = "%s: %d files are left out, as no images or in no class's folder, such as %s."
        _log.warning(note, root, len(stray), stray[0].name)
    return paths


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        cause = f"{path} cannot be read as an image ({error}). Replace or remove it."
        raise InputError(cause) from None


def usual_shape(paths: list[Path], size: tuple[int, int] | None) -> tuple[int, ...]:
    sizes = Counter[tuple[int, int]]()
    coloured = False
    for path in paths:
        with opened(path) as image:
            turned = image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
            sizes[image.size if turned else (image.height, image.width)] += 1
            if not coloured and Image.getmodebase(image.mode) != "L":
                coloured = bool(np.ptp(np.asarray(image.convert("RGB")), axis=2).any())
    if size is None and len(sizes) > 1:
        note = "The images differ in size, so all become %d x %d. data.image_size changes that."
        _log.warning(note, *sizes.most_common(1)[0][0])
    return 3 if coloured else 1, *(size or sizes.most_common(1)[0][0])


def has_16_bits(path: Path) -> bool:
    with opened(path) as image:
        return image.mode.startswith("I")


def decode(
    path: Path,
    shape: tuple[int, ...],
    preprocessing: Preprocessing | None = None,
    deep: bool = False,
) -> NDArray[Any]:
    """An image's pixels as (channels, height, width). `read_images` explains `deep`."""
    channels, height, width = shape
    with opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode == "F":
            raise ValueError("its pixels are fractions of an unknown range; use an .npz")
        if deep and image.mode.startswith("I"):
            image = _as_fractions(image)
        else:
            image = _as_bytes(image, channels)
        if preprocessing:
            image = preprocessing.fit(image, height, width)
        else:
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)
    if image.mode == "F":
        return pixels.clip(0, 1).repeat(channels, axis=0)  # A bicubic filter overshoots.
    return pixels.astype(np.float32) / 255 if deep else pixels


def _as_fractions(image: Image.Image) -> Image.Image:
    counts = np.asarray(image)
    if counts.min() < 0 or counts.max() > _DEEP_WHITE:
        raise ValueError(f"its pixels do not lie between 0 and {_DEEP_WHITE:,}; use an .npz")
    return Image.fromarray(counts.astype(np.float32) / _DEEP_WHITE)


def _as_bytes(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow would clip 16 bits to 8, not scale them.
        image = Image.fromarray((np.asarray(image) // 257).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("L" if channels == 1 else "RGB")
