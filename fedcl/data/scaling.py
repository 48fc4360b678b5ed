"""From stored values to model inputs: (stored / divisor - mean) / std, channel by channel."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fedcl.data.catalog import Indices
from fedcl.data.examples import Examples

_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Scaling:
    divisor: int
    mean: tuple[float, ...] | None = None
    """One for each channel, or each column of a table. None when not standardised."""
    std: tuple[float, ...] | None = None

    @classmethod
    def standardizing(cls, examples: Examples, rows: Indices) -> "Scaling":
        """The scaling under which `rows` have mean 0 and variance 1."""
        channels, per_row = examples.input_shape[0], int(np.prod(examples.input_shape))
        total, squares = np.zeros(channels), np.zeros(channels)
        step = max(_VALUES_AT_ONCE // per_row, 1)
        for start in range(0, len(rows), step):
            block = examples.inputs[rows[start : start + step]].astype(np.float64)
            block = block.reshape(len(block), channels, -1)
            total += np.einsum("ncp->c", block)
            squares += np.einsum("ncp,ncp->c", block, block)
        count = len(rows) * per_row // channels
        mean = total / count
        std = np.sqrt(np.maximum(squares / count - mean**2, 0)) / examples.full_scale
        # A constant channel, such as padding, is only centred.
        std[std == 0] = 1
        centre = mean / examples.full_scale
        return cls(examples.full_scale, tuple(centre.tolist()), tuple(std.tolist()))

    def record(self) -> dict[str, Any]:
        return {
            "divisor": self.divisor,
            "mean": list(self.mean) if self.mean else None,
            "std": list(self.std) if self.std else None,
        }
