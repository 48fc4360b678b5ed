"""Differences from what the receiver holds, whole or cut to a low rank (Vogels et al. 2019)."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedcl.network.codecs.base import Codec
from fedcl.network.factors import as_matrix, exact_product, largest_magnitude, leading_factors

_FACTOR_BITS = 20
"""Factors are multiplied as whole numbers of so many bits. Any sum of products then fits 52."""


class Difference(Codec):
    """Weights travel as differences in either direction, and what rounding loses is sent later."""

    error_feedback: bool = True
    """Whether a sender adds what it left out to its next message. Turn it off to save each client
    a residual as large as the model; what is left out is then lost."""

    def reduced_count(self, shape: Sequence[int]) -> int:
        """How many values are sent for a tensor of this shape."""
        return math.prod(shape)

    def reduce(self, tensor: Tensor, rng: np.random.Generator) -> Tensor:
        """The flat values that are sent for a tensor."""
        return tensor.reshape(-1)

    def expand(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        """The tensor that `reduce` gave these values for, as nearly as they tell."""
        return values.view(tuple(shape))


class LowRank(Difference):
    """Each kernel's difference as two thin factors. Biases and thin matrices travel whole."""

    rank: int = Field(default=8, ge=1, le=4096)
    """How many directions of each kernel are sent. A kernel of m rows and n columns then takes
    rank x (m + n) values. Lower it to send fewer bytes, and raise it if learning slows."""

    def reduced_count(self, shape: Sequence[int]) -> int:
        if len(shape) < 2:
            return math.prod(shape)
        return min(math.prod(shape), self.rank * (shape[0] + math.prod(shape[1:])))

    def reduce(self, tensor: Tensor, rng: np.random.Generator) -> Tensor:
        count = self.reduced_count(tensor.shape)
        if count == tensor.numel():
            return tensor.reshape(-1)
        if not tensor.isfinite().all():
            return tensor.new_full((count,), math.nan)
        size = largest_magnitude(tensor) or 1.0
        matrix = as_matrix(tensor) / size
        is_tall = len(matrix) > matrix.shape[1]
        # Two spare directions make the first ones come out better.
        short, long = leading_factors(matrix.T if is_tall else matrix, self.rank + 2, rng)
        roots = long[: self.rank].double().norm(dim=1, keepdim=True).sqrt().to(long.dtype)
        short = short[: self.rank] * roots
        long = (long[: self.rank] / roots).nan_to_num_(0.0)
        left, right = (long, short) if is_tall else (short, long)
        return torch.cat([left.flatten(), right.flatten()]).mul_(math.sqrt(size))

    def expand(self, values: Tensor, shape: Sequence[int]) -> Tensor:
        if len(values) == math.prod(shape):
            return super().expand(values, shape)
        largest = largest_magnitude(values)
        unit = math.ldexp(1, max(math.frexp(largest)[1], -48) - _FACTOR_BITS)
        levels = (values.double() / unit).round()
        left, right = levels.tensor_split([self.rank * shape[0]])
        product = exact_product(left.view(self.rank, -1), right.view(self.rank, -1))
        return product.mul_(unit * unit).to(values.dtype).view(tuple(shape))
