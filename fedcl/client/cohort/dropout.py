"""Dropout whose mask is the same alone or in a cohort, with or without padding."""

import math

from torch import Tensor, nn

from fedcl.client.cohort.draws import draw_keys, hashed
from fedcl.client.cohort.sweep import current

KINDS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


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
