"""Masks, which give each pixel of an image a class. A class is named by its value in the masks."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.own.options import FileOptions
from fedcl.data.own.tables import Table

IGNORED = -1
_USUAL_VOID = 255
_MOST_NUMBERED = 99
"""Classes up to this are taken to be numbered, and higher ones to be shades of grey."""
_MOST_SHADES = 20
_MOST_CLASSES = 1000
_LARGEST = (1 << 24) - 1
"""That of a white pixel in a mask of colours."""
_VALUES_AT_ONCE = 1 << 22


def without_channel(masks: NDArray[Any], size: tuple[int, ...]) -> NDArray[Any]:
    """Masks that were saved with a channel, as images are, in the shape (rows, *size)."""
    has_one_channel = masks.shape[1:] in ((1, *size), (*size, 1))
    return masks.reshape(len(masks), *size) if has_one_channel else masks


def read_masks(
    table: Table, name: str, size: tuple[int, ...], options: FileOptions, agreed: Sequence[str]
) -> NDArray[Any]:
    """The masks of images of this `size`, with `IGNORED` for each pixel that is.

    `agreed` are the classes that the run has so far.
    """
    masks = without_channel(table.arrays(name), size)
    if masks.shape[1:] != size:
        cause = f"the mask has the size {masks.shape[1:]}, and its image has {size}"
        raise table.fault(0, name, cause, "data.label")
    if masks.dtype.kind == "f" or masks.dtype.itemsize > 2:
        wrong = (masks != masks.round()) | (abs(masks) > _LARGEST)
        for row in np.flatnonzero(wrong.reshape(len(masks), -1).any(1))[:1]:
            cause = f"the mask holds {masks[row][wrong[row]][0]:g}, and a class is a whole number"
            raise table.fault(row, name, cause, "data.label")
    masks = masks.astype(np.int16 if masks.dtype.itemsize == 1 else np.int32)
    masks[masks < 0] = IGNORED
    values = {*values_in(masks), *map(int, agreed)}
    ignored = options.ignored_class
    if ignored == "auto" and str(_USUAL_VOID) not in agreed and has_void(values):
        ignored = _USUAL_VOID
    if isinstance(ignored, int):
        masks[masks == ignored] = IGNORED
        values.discard(ignored)
    if len(values) > _MOST_CLASSES or (_USUAL_VOID in values and len(values) > _MOST_SHADES):
        raise InputError(
            f"the masks of {table.origin} have {len(values):,} different values, as if their edges "
            "had been smoothed. Save each pixel as its class, or name data.ignored_class.",
            "data.label",
        )
    return masks


def has_void(values: Collection[int]) -> bool:
    """Whether 255 stands beside numbered classes, and so by custom marks the pixels to ignore."""
    others = (value for value in values if value != _USUAL_VOID)
    return _USUAL_VOID in values and 0 < max(others, default=0) <= _MOST_NUMBERED


def values_in(masks: NDArray[Any]) -> list[int]:
    """The classes of these masks. The background, 0, is always one."""
    found = {0}
    for block in _blocks(masks):
        found.update(np.flatnonzero(np.bincount(block[block > 0])).tolist())
    return sorted(found)


def as_outputs(masks: NDArray[Any], classes: Sequence[str]) -> NDArray[np.int16]:
    """The masks with the number of each class among `classes`. Any other pixel is ignored."""
    values = list(map(int, classes))
    outputs = np.full(max(values) + 2, IGNORED, np.int16)  # The last entry takes the -1 too.
    outputs[values] = np.arange(len(values))
    last = len(outputs) - 1
    return np.concatenate([outputs[b.astype(int).clip(IGNORED, last)] for b in _blocks(masks)])


def _blocks(masks: NDArray[Any]) -> Iterable[NDArray[Any]]:
    """A few rows at a time, since indexing and counting widen each pixel to eight bytes."""
    return np.array_split(masks, masks.size // _VALUES_AT_ONCE + 1)
