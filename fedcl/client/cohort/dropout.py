"""Dropout and noise that are the same alone or in a cohort, with or without padding."""

import math

from torch import Tensor, nn

from fedcl.client.cohort.draws import draw_keys, hashed, normal, row_keys
from fedcl.client.cohort.sweep import current
from fedcl.models.vae import Noise

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
KINDS = (*_DROPOUTS, Noise)
"""The layers that draw random numbers."""


def addressed(layer: nn.Module) -> nn.Module | None:
    """What stands in for a layer of one of the `KINDS`."""
    if isinstance(layer, Noise):
        return AddressedNoise(layer)
    return AddressedDropout(layer) if isinstance(layer, _DROPOUTS) else None


class AddressedDropout(nn.Module):
    def __init__(self, layer: nn.Dropout | nn.Dropout1d | nn.Dropout2d | nn.Dropout3d) -> None:
        super().__init__()
        self.p = layer.p
        self.whole_channels = not isinstance(layer, nn.Dropout)

    def forward(self, x: Tensor) -> Tensor:
        sweep = current.sweep
        if not sweep.training or self.p == 0:
            return x
        assert sweep.keys is not None
        sweep.draws += 1
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if self.whole_channels else x.shape
        bits = hashed(draw_keys(sweep.keys, sweep.draws), math.prod(shape) // len(sweep.keys))
        keep = (bits >> 8 >= round((self.p - 0.5) * 2**24)).view(shape)
        return x * keep.to(x.dtype).mul_(1 / (1 - self.p) if self.p < 1 else 0)


class AddressedNoise(nn.Module):
    """Outside training a row's noise follows from its values, so that its score is its own."""

    def __init__(self, layer: Noise) -> None:
        super().__init__()
        self.size = layer.size

    def forward(self, x: Tensor) -> Tensor:
        sweep = current.sweep
        if not sweep.training:
            return normal(row_keys(x), self.size, x.dtype)
        assert sweep.keys is not None
        sweep.draws += 1
        count = len(x) // len(sweep.keys) * self.size
        return normal(draw_keys(sweep.keys, sweep.draws), count, x.dtype).view(len(x), self.size)
