"""Arrays that stay on the disk."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices


@dataclass(frozen=True)
class Mapped:
    """Chosen rows of memory-mapped arrays laid end to end. Only the rows asked for are read."""

    parts: tuple[NDArray[Any], ...]
    rows: Indices
    dtype: np.dtype[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the chosen rows would have as one array."""
        return (len(self.rows), *self.parts[0].shape[1:])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: Indices) -> NDArray[Any]:
        places = self.rows[rows]
        start = 0
        block = np.empty((len(places), *self.shape[1:]), self.dtype)
        for part in self.parts:
            inside = (places >= start) & (places < start + len(part))
            block[inside] = part[places[inside] - start]
            start += len(part)
        return block
