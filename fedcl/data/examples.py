"""A whole data set, before it is cut into tasks. Everywhere else a row is its index here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Grouping:
    """A further column that sorts rows into named groups, such as CIFAR-100's superclasses."""

    codes: Indices
    names: tuple[str, ...]


@dataclass(frozen=True)
class Examples:
    """Runs in one process share these arrays, so nothing may write to them."""

    inputs: NDArray[Any]
    """[rows, channels, height, width] or [rows, columns], in the type they were stored in."""
    labels: Indices
    """Each row's index in `label_names`; zeros for data without labels."""
    label_names: tuple[str, ...]
    """Empty for data without labels."""
    is_test: Mask
    files: Mapping[str, str]
    """The SHA-256 of each file's content, by a name that is the same on every machine."""
    full_scale: int = 1
    """The stored value that stands for 1."""
    binary: bool = False
    columns: tuple[str, ...] = ()
    """The names of the input columns, where they have any."""
    groupings: Mapping[str, Grouping] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def input_shape(self) -> tuple[int, ...]:
        return tuple(self.inputs.shape[1:])
