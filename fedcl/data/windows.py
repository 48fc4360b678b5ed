"""Windows over a time series. They share the series' memory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices


@dataclass(frozen=True)
class Windows:
    """Looks like an array of the shape (windows, columns, length). Only those asked for are
    built."""

    values: NDArray[Any]
    """The table, of the shape (rows, columns)."""
    order: Indices
    """Its rows, series by series and in time order."""
    ends: Indices
    """For each window, the place in `order` of its last row."""
    length: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that the windows would have as one array."""
        return len(self.ends), self.values.shape[1], self.length

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, windows: Indices) -> NDArray[Any]:
        places = self.ends[windows, None] + np.arange(1 - self.length, 1)
        return np.ascontiguousarray(self.values[self.order[places]].transpose(0, 2, 1))
