"""Unbiased quantisation: a value goes to one of its two neighbouring levels, the nearer more often.

The levels of a block lie evenly on [-s, s], where s is its largest magnitude. From two bits on
there are 2**bits - 1 of them, so that 0 is a level and a weight that did not move stays put.
"""

from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from fedcl.network.codecs.base import Codec, only_tensor
from fedcl.network.encoded import Array, Levels


class Quantize(Codec):
    """A few bits per value, rounded at random without bias, and one scale per block."""

    bits: Annotated[int, Field(ge=1, le=8)] = 8
    """The bits that each value takes. Fewer bits send fewer bytes and add more noise."""
    block: Annotated[int, Field(ge=1)] = 256
    """How many consecutive values share a scale. Lower it if a few large values make the rest
    coarse; each block costs one more float."""

    @property
    def contracts(self) -> bool:
        # With the levels -s and s alone an error can reach 2s, which would compound.
        return self.bits > 1

    @property
    def _top(self) -> int:
        return max(1, (1 << self.bits) - 2)

    def encode(self, values: Tensor, rng: np.random.Generator) -> tuple[Array, ...]:
        blocks = self._blocks(values)
        scales = blocks.abs().amax(dim=1)
        # A block that is all zero, or not finite, is decoded from its scale whatever its levels.
        ratios = (blocks / scales[:, None]).nan_to_num_(0.0).view(-1)[: len(values)]
        steps = ratios.add_(1).mul_(self._top / 2)
        below = steps.floor()
        chance = torch.from_numpy(rng.random(len(values), dtype=np.float32)).to(values.device)
        levels = below.to(torch.uint8) + (chance < steps.sub_(below))
        return Levels(levels, self.bits), scales

    def decode(self, arrays: tuple[Array, ...], count: int) -> Tensor:
        if not (arrays and isinstance(arrays[0], Levels) and arrays[0].bits == self.bits):
            raise ValueError(f"expected levels of {self.bits} bits")
        levels = only_tensor((arrays[0].values,), count, torch.uint8)
        scales = only_tensor(arrays[1:], -(-count // self.block), torch.float32, torch.float64)
        if count and ((levels.max() > self._top) | (scales.min() < 0)):
            raise ValueError("a level or a scale is out of range")
        half = self._top / 2
        ratios = levels.to(scales.dtype).sub_(half).div_(half)
        return self._blocks(ratios).mul_(scales[:, None]).view(-1)[:count]

    def _blocks(self, values: Tensor) -> Tensor:
        width = max(1, min(self.block, len(values)))
        missing = -len(values) % width
        return (pad(values, (0, missing)) if missing else values).reshape(-1, width)


class Int8(Quantize):
    """`quantize` with 255 levels."""

    bits: Literal[8] = 8
    """The bits that each value takes. For another number, use the kind `quantize`."""


class Int4(Quantize):
    """`quantize` with 15 levels."""

    bits: Literal[4] = 4
    """The bits that each value takes. For another number, use the kind `quantize`."""


class Int2(Quantize):
    """`quantize` with 3 levels."""

    bits: Literal[2] = 2
    """The bits that each value takes. For another number, use the kind `quantize`."""
