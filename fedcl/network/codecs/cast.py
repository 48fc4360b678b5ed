"""Floats of 16 bits, rounded to the nearest."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedcl.network.codecs.base import Codec, only_tensor
from fedcl.network.encoded import Array


def saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    """`values` as `dtype`. Finite ones beyond its range stop at its edge; NaN and inf stay."""
    edge = torch.finfo(dtype).max
    if edge < torch.finfo(values.dtype).max:
        values = torch.where(values.isinf(), values, values.clamp(-edge, edge))
    return values.to(dtype)


class Cast(Codec):
    """Sends values as a narrower floating-point type."""

    dtype: ClassVar[torch.dtype]

    def encode(self, values: Tensor, rng: np.random.Generator) -> tuple[Array, ...]:
        return (saturate(values, self.dtype),)

    def decode(self, arrays: tuple[Array, ...], count: int) -> Tensor:
        return only_tensor(arrays, count, self.dtype)


class Float16(Cast):
    """Two bytes per value, with 11 significant bits and a range of 65504."""

    dtype = torch.float16


class BFloat16(Cast):
    """Two bytes per value, with 8 significant bits and the range of float32."""

    dtype = torch.bfloat16
