"""The largest magnitudes of a whole part."""

import math
from fractions import Fraction
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from fedcl.network.codecs.base import Sparsifier

STRIDE = 101


class TopK(Sparsifier):
    """Only the values of largest magnitude. Among equals the earlier position wins."""

    fraction: Annotated[float, Field(ge=1e-6, le=1)] = 0.01
    """The share of the values that is sent, rounded up to a whole number of values. Lower it to
    send fewer bytes, and raise it if learning slows."""

    def keeps(self, count: int) -> int:
        # In floats 0.07 x 100 is a hair over 7, and would round up to 8.
        return math.ceil(Fraction(repr(self.fraction)) * count)

    def select(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        keep = self.keeps(len(values))
        # A NaN ranks first, so that a diverged update cannot pass for a sound one.
        sizes = values.abs().nan_to_num_(nan=math.inf, posinf=math.inf)
        least, index = _at_least_kth(sizes, keep)
        if surplus := len(index) - keep:
            tied = sizes[index] == least
            index = index[~tied | (tied.cumsum(0) <= tied.sum() - surplus)]
        return index


def _at_least_kth(sizes: Tensor, k: int) -> tuple[float, Tensor]:
    """The k-th largest size, and positions that reach it: the k to send, and maybe more ties."""
    if sizes.device.type != "cpu":
        least = float(sizes.topk(k, sorted=False).values.min())
        return least, (sizes >= least).nonzero().squeeze(1)
    # On a CPU numpy selects several times faster than torch, but slowly among many equal values,
    # such as a frozen layer's zeros. So first keep what exceeds a floor guessed from a sample.
    array = sizes.numpy()
    sample = np.sort(array[::STRIDE])
    guess = sample[max(0, len(sample) - 2 * k // STRIDE - 16)]
    for floor in (guess, 0):
        index = np.flatnonzero(array > floor)
        if len(index) >= k:
            least = float(np.partition(array[index], -k)[-k])
            return least, torch.from_numpy(index[array[index] >= least])
    # Zeros make up the count, and the first k places hold enough of them.
    chosen = array > 0
    chosen[:k] = True
    return 0.0, torch.from_numpy(np.flatnonzero(chosen))
