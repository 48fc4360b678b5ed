"""Random numbers inside a step: a hash of (client's key, draw, place in the client's own tensor).

So they are the same alone or in a cohort, on every device, and whatever rows follow.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

Apply = Callable[[Callable[[Tensor], Tensor], Tensor], Tensor]


class Draws:
    """One client's random numbers. Each call gives new ones.

    `apply(function, key)` gives `function(key)`. A cohort computes that for all its keys at once.
    """

    def __init__(
        self, key: Tensor, dtype: torch.dtype, first: int = 0, apply: Apply = operator.call
    ) -> None:
        self._apply = apply
        self._key = key
        self._dtype = dtype
        self._count = first

    def key(self) -> Tensor:
        """A key for further draws."""
        return self._next(lambda key: key)

    def uniform(self, *shape: int) -> Tensor:
        """Numbers strictly between 0 and 1. Give sizes one by one, as in `uniform(3, 4)`."""
        return self._next(lambda key: uniform(key, math.prod(shape), self._dtype)).view(shape)

    def normal(self, *shape: int) -> Tensor:
        """Standard normal numbers."""
        return self._next(lambda key: normal(key, math.prod(shape), self._dtype)).view(shape)

    def integers(self, high: Tensor | int, *shape: int) -> Tensor:
        """Whole numbers from 0 to `high` - 1."""
        bits = self._next(lambda key: hashed(key, math.prod(shape)).long() + 2**31)
        return bits.view(shape) % high

    def _next(self, draw: Callable[[Tensor], Tensor]) -> Tensor:
        self._count += 1
        return self._apply(lambda key: draw(draw_keys(key, -self._count)), self._key)


def hashed(keys: Tensor, count: int) -> Tensor:
    """`count` random int32 for each key, on a new last axis."""
    return _mix(_places(1 << count.bit_length(), keys.device)[:count] ^ keys[..., None])


def uniform(keys: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`count` numbers between 0 and 1 for each key, on a new last axis."""
    return ((hashed(keys, count) >> 9).to(dtype) + (2**22 + 0.5)) / 2**23


def normal(keys: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`count` standard normal numbers for each key, on a new last axis."""
    return torch.erfinv(2 * uniform(keys, count, dtype) - 1) * math.sqrt(2)


def row_keys(x: Tensor) -> Tensor:
    """A key for each row, from its values to the nearest 1/256."""
    levels = (x.flatten(1) * 256).round().int()
    count = levels.shape[1]
    return _mix(_places(1 << count.bit_length(), x.device)[:count] ^ levels).sum(1).int()


def draw_keys(keys: Tensor, draw: int) -> Tensor:
    """The clients' keys for the draw with this number in a pass."""
    return _mix(_mix(keys) + draw)


@lru_cache(maxsize=64)
def _places(count: int, device: torch.device) -> Tensor:
    return _mix(torch.arange(count, dtype=torch.int32, device=device))


def _mix(bits: Tensor) -> Tensor:
    """NumPy's calls take a fraction of the time of torch's, but `vmap` and export miss them."""
    is_plain = type(bits) is Tensor and not torch._C._are_functorch_transforms_active()
    if is_plain and bits.is_cpu and bits.ndim:
        return torch.from_numpy(_murmur(bits.numpy()))
    return _murmur(bits)  # type: ignore[no-any-return]


def _murmur(bits: Any) -> Any:
    """MurmurHash3's 32-bit finaliser. The masks undo the sign extension of int32 shifts."""
    bits = bits ^ (bits >> 16 & 0xFFFF)
    bits *= 0x85EBCA6B - 2**32
    bits ^= bits >> 13 & 0x7FFFF
    bits *= 0xC2B2AE35 - 2**32
    bits ^= bits >> 16 & 0xFFFF
    return bits
