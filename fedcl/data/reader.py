"""Turns row numbers into model inputs and targets, on the device."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedcl.data.catalog import Indices
from fedcl.data.examples import Examples
from fedcl.data.scaling import Scaling
from fedcl.data.transforms import Transform


@dataclass(frozen=True)
class Reader:
    """Holds no state that changes, so any number of threads may fetch at once."""

    stored: Tensor
    labels: Indices
    targets: Indices
    """[tasks, labels]: the output for each label of each task."""
    scaling: Scaling
    transform: Transform | None
    dtype: torch.dtype = torch.float32
    shift: Tensor | None = None
    divisor: Tensor | None = None

    @classmethod
    def of(
        cls, examples: Examples, targets: Indices, scaling: Scaling, transform: Transform | None
    ) -> "Reader":
        bare = cls(torch.from_numpy(examples.inputs), examples.labels, targets, scaling, transform)
        return bare.to(torch.device("cpu"), torch.float32)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Reader":
        scaling = self.scaling

        def in_stored_units(values: tuple[float, ...]) -> Tensor:
            per_channel = torch.tensor([v * scaling.divisor for v in values], dtype=dtype)
            return per_channel.view(-1, *[1] * (self.stored.ndim - 2)).to(device)

        scaled = scaling.std is not None or scaling.divisor != 1
        return replace(
            self,
            stored=self.stored.to(device),
            transform=self.transform.to(device, dtype) if self.transform else None,
            dtype=dtype,
            shift=in_stored_units(scaling.mean) if scaling.mean else None,
            divisor=in_stored_units(scaling.std or (1.0,)) if scaled else None,
        )

    def fetch(self, rows: Indices, tasks: Indices) -> tuple[Tensor, Tensor]:
        if rows.ndim != 1 or rows.shape != tasks.shape:
            raise ValueError(f"need one task per row, not shapes {rows.shape} and {tasks.shape}")
        # index_select copies, so the steps in place below never reach the stored rows.
        inputs = self.stored.index_select(0, self._on_device(rows))
        if self.transform and len(rows):
            # Rows of one task share a line of the transform's tables, which spares copying it.
            alike = bool((tasks == tasks[0]).all())
            inputs = self.transform(inputs, self._on_device(tasks[:1] if alike else tasks))
        inputs = inputs.to(self.dtype)
        if self.shift is not None:
            inputs.sub_(self.shift)
        if self.divisor is not None:
            inputs.div_(self.divisor)
        return inputs, self._on_device(self.targets[tasks, self.labels[rows]])

    def _on_device(self, indices: Indices) -> Tensor:
        # torch takes neither the reversed nor the read-only views that numpy hands out.
        return torch.from_numpy(np.array(indices, dtype=np.int64)).to(self.stored.device)
