"""What a task does to its inputs. Applied as rows are fetched, so tasks share one copy of them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from fedcl.core.randomness import generator


class Transform(Protocol):
    def __call__(self, stored: Tensor, tasks: Tensor) -> Tensor:
        """Rows in their stored type, each as its task shows it. May return another type.

        `tasks` has one entry for each row, or a single one that holds for all.
        """

    def to(self, device: torch.device, dtype: torch.dtype) -> "Transform": ...


@dataclass(frozen=True)
class Permutations:
    """A fixed shuffle of the pixels (or columns) for each task but the first."""

    sources: Tensor
    """[tasks, pixels]: where each pixel comes from. The channels of a pixel move together."""

    @classmethod
    def draw(cls, shape: tuple[int, ...], count: int, seed: int) -> "Permutations":
        pixels = int(np.prod(shape[-2:]))
        drawn = [generator(seed, "permutation", t).permutation(pixels) for t in range(1, count)]
        return cls(torch.from_numpy(np.stack([np.arange(pixels), *drawn])))

    def __call__(self, stored: Tensor, tasks: Tensor) -> Tensor:
        return _pick(stored, self.sources[tasks]).view(stored.shape)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Permutations":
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
        mid_y, mid_x = (height - 1) / 2, (width - 1) / 2
        angle = np.radians(degrees)[:, None]
        # Rounded, so that quarter turns land exactly on pixels.
        from_y = np.round(mid_y + (y - mid_y) * np.cos(angle) + (x - mid_x) * np.sin(angle), 9)
        from_x = np.round(mid_x + (x - mid_x) * np.cos(angle) - (y - mid_y) * np.sin(angle), 9)
        if nearest:
            from_y, from_x = np.floor(from_y + 0.5), np.floor(from_x + 0.5)
        steps = np.array([(0, 0)] if nearest else [(0, 0), (0, 1), (1, 0), (1, 1)])
        tap_y = np.floor(from_y) + steps[:, 0, None, None]
        tap_x = np.floor(from_x) + steps[:, 1, None, None]
        inside = (tap_y >= 0) & (tap_y < height) & (tap_x >= 0) & (tap_x < width)
        weights = torch.from_numpy((1 - abs(from_y - tap_y)) * (1 - abs(from_x - tap_x)) * inside)
        sources = ((tap_y * width + tap_x) * inside).astype(np.int64)
        return cls(torch.from_numpy(sources), weights, weights)

    def __call__(self, stored: Tensor, tasks: Tensor) -> Tensor:
        # Products and sums are kept apart: a fused multiply-add may round the tail of a batch
        # differently, and a row's value would then depend on its neighbours.
        first, *others = (
            _pick(stored, sources[tasks]).to(weights.dtype).mul_(weights[tasks, None])
            for sources, weights in zip(self.sources, self.weights, strict=True)
        )
        for tap in others:
            first.add_(tap)
        return first.view(stored.shape)

    def to(self, device: torch.device, dtype: torch.dtype) -> "Rotations":
        weights = self.exact_weights.to(dtype).to(device)
        return Rotations(self.sources.to(device), self.exact_weights, weights)


def _pick(stored: Tensor, sources: Tensor) -> Tensor:
    """[rows, channels, pixels], reading each row's pixels from the places in `sources`."""
    planes = stored.view(len(stored), -1, sources.shape[1])
    return planes.gather(2, sources[:, None].expand_as(planes))
