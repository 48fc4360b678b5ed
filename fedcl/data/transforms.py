"""What happens to inputs as a batch is fetched. So all tasks share one stored copy of them."""

import math
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedcl.core.randomness import generator, scrambled
from fedcl.data.catalog import Indices
from fedcl.data.scaling import Scaler, Scaling


@dataclass(frozen=True)
class RowKeys:
    """Says which rows a transform is given. Each array has one entry for each row."""

    rows: Indices
    tasks: Indices
    steps: Indices | None = None
    """In training, a key made from the seed, the client, the round, the step and the row's place
    in its batch. Else None. A row's number is no part of it, since a site numbers its own rows."""

    def task_index(self, device: torch.device) -> Tensor:
        """Indexes a table by task. Rows of one task share one entry, which spares a copy."""
        alike = len(self.tasks) and (self.tasks == self.tasks[0]).all()
        return torch.from_numpy(np.array(self.tasks[:1] if alike else self.tasks)).to(device)

    def random_bits(self) -> Indices | None:
        """In training, 64 random bits for each row, which no other row of the batch affects."""
        if self.steps is None:
            return None
        return scrambled(self.steps)


class Transform(Protocol):
    """One step on the way from stored rows to model inputs."""

    def __call__(self, inputs: Tensor, keys: RowKeys) -> Tensor:
        """The changed rows. A row's result may depend on its own values and keys alone.

        It may write to `inputs`, and may return another type or shape.
        """

    def to(self, device: torch.device, dtype: torch.dtype) -> "Transform":
        """The same transform for inputs on `device`, and a model that computes in `dtype`."""


@dataclass(frozen=True)
class Scaled:
    """Applies a `Scaling` to rows of a `shape`."""

    scaling: Scaling
    shape: tuple[int, ...]
    wide: bool
    """Whether to compute in float64. A column such as 1,700,000,000 give or take 10 must be
    centred before it is rounded."""
    scaler: Scaler | None = None

    def __call__(self, inputs: Tensor, keys: RowKeys) -> Tensor:
        assert self.scaler is not None, "`to` places it first"
        return self.scaler(inputs)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Scaled":
        """Places the constants on the device."""
        scaler = self.scaling.on(self.shape, device, torch.float64 if self.wide else dtype)
        return replace(self, scaler=scaler)


@dataclass(frozen=True)
class Permutations:
    """A fixed shuffle of the pixels (or columns) for each task but the first."""

    sources: Tensor
    """[tasks, pixels]: where each pixel comes from. The channels of a pixel move together."""

    @classmethod
    def draw(cls, shape: tuple[int, ...], count: int, seed: int) -> "Permutations":
        """Draws the shuffles of `count` tasks from the seed."""
        pixels = int(np.prod(shape[-2:]))
        drawn = [generator(seed, "permutation", t).permutation(pixels) for t in range(1, count)]
        return cls(torch.from_numpy(np.stack([np.arange(pixels), *drawn])))

    def __call__(self, inputs: Tensor, keys: RowKeys) -> Tensor:
        return _pick(inputs, self.sources[keys.task_index(inputs.device)]).view(inputs.shape)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Permutations":
        """Places the shuffles on the device."""
        return Permutations(self.sources.to(device))


@dataclass(frozen=True)
class Rotations:
    """An anticlockwise turn about the centre for each task. Corners are filled with zeros."""

    sources: Tensor
    """[taps, tasks, pixels]: the neighbours that each pixel is blended from."""
    exact_weights: Tensor
    """Their weights in float64, kept so that a change of type never rounds twice."""
    weights: Tensor

    @classmethod
    def by(cls, shape: tuple[int, ...], degrees: list[float], nearest: bool) -> "Rotations":
        """Bilinear, or from the nearest pixel, which keeps binary images binary."""
        height, width = shape[-2:]
        y, x = np.divmod(np.arange(height * width), width)
        mid_y = (height - 1) / 2
        mid_x = (width - 1) / 2
        angle = np.radians(degrees)[:, None]
        # Rounded, so that quarter turns land exactly on pixels.
        from_y = np.round(mid_y + (y - mid_y) * np.cos(angle) + (x - mid_x) * np.sin(angle), 9)
        from_x = np.round(mid_x + (x - mid_x) * np.cos(angle) - (y - mid_y) * np.sin(angle), 9)
        if nearest:
            from_y = np.floor(from_y + 0.5)
            from_x = np.floor(from_x + 0.5)
        steps = np.array([(0, 0)] if nearest else [(0, 0), (0, 1), (1, 0), (1, 1)])
        tap_y = np.floor(from_y) + steps[:, 0, None, None]
        tap_x = np.floor(from_x) + steps[:, 1, None, None]
        inside = (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
        weights = torch.from_numpy((1 - abs(from_y - tap_y)) * (1 - abs(from_x - tap_x)) * inside)
        sources = ((tap_y * width + tap_x) * inside).astype(np.int64)
        return cls(torch.from_numpy(sources), weights, weights)

    def __call__(self, inputs: Tensor, keys: RowKeys) -> Tensor:
        tasks = keys.task_index(inputs.device)
        # Products and sums are kept apart: a fused multiply-add may round the tail of a batch
        # differently, and a row's value would then depend on its neighbours.
        first, *others = (
            _pick(inputs, sources[tasks]).to(weights.dtype).mul_(weights[tasks, None])
            for sources, weights in zip(self.sources, self.weights, strict=True)
        )
        for tap in others:
            first.add_(tap)
        return first.view(inputs.shape)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Rotations":
        """Places the neighbours and their weights on the device."""
        weights = self.exact_weights.to(dtype).to(device)
        return Rotations(self.sources.to(device), self.exact_weights, weights)


def _pick(stored: Tensor, sources: Tensor) -> Tensor:
    """[rows, channels, pixels], reading each row's pixels from the places in `sources`."""
    planes = stored.view(
        len(stored), math.prod(stored.shape[1:]) // sources.shape[1], sources.shape[1]
    )
    if len(sources) == 1 and planes.dtype == torch.float32:  # Only then is this faster.
        return planes.flatten(0, 1).index_select(1, sources[0]).view(planes.shape)
    return planes.gather(2, sources[:, None].expand_as(planes))
