"""Dropout whose mask is a hash of (client's key, call, place in the client's own batch).

So a mask is the same alone or in a cohort, with or without padding, and on every device.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor, nn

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
        keys = _mix(_mix(sweep.keys) + sweep.draws)
        count = math.prod(shape) // len(keys)
        bits = _mix(_places(1 << count.bit_length(), x.device)[:count] ^ keys[:, None])
        keep = (bits >> 8 >= round((self.p - 0.5) * 2**24)).view(shape)
        return x * keep.to(x.dtype).mul_(1 / (1 - self.p) if self.p < 1 else 0)


@lru_cache(maxsize=64)
def _places(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(count, dtype=torch.int32, device=device))


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser. The masks undo the sign extension of int32 shifts."""
    bits = (bits ^ (bits >> 16).bitwise_and_(0xFFFF)).mul_(0x85EBCA6B - 2**32)
    bits = bits.bitwise_xor_((bits >> 13).bitwise_and_(0x7FFFF)).mul_(0xC2B2AE35 - 2**32)
    return bits.bitwise_xor_((bits >> 16).bitwise_and_(0xFFFF))
