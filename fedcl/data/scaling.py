"""From stored values to model inputs: (stored / divisor - mean) / std, channel by channel."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcl.data.catalog import Indices
from fedcl.data.mapped import Mapped
from fedcl.data.record import ScalingRecord
from fedcl.data.windows import Windows

_VALUES_AT_ONCE = 2**18


@dataclass(frozen=True)
class Scaling:
    """The constants that turn stored values into model inputs."""

    divisor: int
    mean: tuple[float, ...] | None = None
    """One for each channel, or each column of a table. None when not standardised."""
    std: tuple[float, ...] | None = None
    fill: tuple[float, ...] | None = None
    """What stands in for a missing value of each channel. None where there can be none."""

    @classmethod
    def from_record(cls, record: ScalingRecord) -> "Scaling":
        """Reads the `scaling` entry of `data.json`."""
        lists = (record.get("mean"), record.get("std"), record.get("fill"))
        return cls(record["divisor"], *(tuple(values) if values else None for values in lists))

    @classmethod
    def standardizing(
        cls, inputs: NDArray[Any] | Mapped | Windows, full_scale: int, rows: Indices
    ) -> "Scaling":
        """The scaling under which `rows` have mean 0 and variance 1."""
        channels = inputs.shape[1]
        per_row = int(np.prod(inputs.shape[1:]))
        total = np.zeros(channels)
        squares = np.zeros(channels)
        step = max(_VALUES_AT_ONCE // per_row, 1)
        for start in range(0, len(rows), step):
            block = inputs[rows[start : start + step]].astype(np.float64)
            block = block.reshape(len(block), channels, -1)
            total += np.einsum("ncp->c", block)
            squares += np.einsum("ncp,ncp->c", block, block)
        count = len(rows) * per_row // channels
        mean = total / count
        std = np.sqrt(np.maximum(squares / count - mean**2, 0)) / full_scale
        # A constant channel, such as padding, is only centred.
        std[std == 0] = 1
        centre = mean / full_scale
        return cls(full_scale, tuple(centre.tolist()), tuple(std.tolist()))

    def record(self) -> ScalingRecord:
        """The `scaling` entry of `data.json`."""
        record: ScalingRecord = {
            "divisor": self.divisor,
            "mean": list(self.mean) if self.mean else None,
            "std": list(self.std) if self.std else None,
        }
        if self.fill:
            record["fill"] = list(self.fill)
        return record

    def on(self, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> "Scaler":
        """Prepares the scaling for rows of a `shape`, on a device and in a `dtype`."""

        def in_stored_units(values: tuple[float, ...]) -> Tensor:
            per_channel = torch.tensor([v * self.divisor for v in values], dtype=dtype)
            return per_channel.view(-1, *[1] * (len(shape) - 1)).to(device)

        scaled = self.std is not None or self.divisor != 1
        return Scaler(
            dtype,
            in_stored_units(self.fill) if self.fill else None,
            in_stored_units(self.mean) if self.mean else None,
            in_stored_units(self.std or (1.0,)) if scaled else None,
        )


@dataclass(frozen=True)
class Scaler:
    """A `Scaling` as tensors on a device, ready to apply."""

    dtype: torch.dtype
    fill: Tensor | None
    shift: Tensor | None
    divisor: Tensor | None

    def __call__(self, stored: Tensor) -> Tensor:
        """Fills in missing values and scales a batch. It may write to `stored`."""
        inputs = stored.to(self.dtype)
        if self.fill is not None and _may_have_gaps(inputs):
            inputs = torch.where(inputs.isnan(), self.fill, inputs)
        if self.shift is not None:
            inputs.sub_(self.shift)
        if self.divisor is not None:
            inputs.div_(self.divisor)
        return inputs


def _may_have_gaps(inputs: Tensor) -> bool:
    """A sum finds a NaN in a tenth of the time that filling takes. But a GPU would have to be
    waited for, and an exported graph cannot branch."""
    return not inputs.is_cpu or torch.compiler.is_exporting() or bool(inputs.sum().isnan())
