"""The random numbers on which privacy rests: from the seed in a simulation, and else secret."""

import math
import os
from abc import ABC, abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcl.data import Indices


class Randomness(ABC):
    """A stream of random numbers for sampling and for noise."""

    @abstractmethod
    def uniform(self, count: int) -> NDArray[np.float64]:
        """Numbers between 0 and 1."""

    @abstractmethod
    def add_noise(self, tensor: Tensor, deviation: float) -> None:
        """Add independent Gaussian noise to each entry, in place."""

    def key(self) -> int:
        """A key for the draws of dropout and augmentation."""
        return int(self.uniform(1)[0] * 2**52)

    def poisson_sample(self, count: int, rate: float) -> Indices:
        """The numbers below `count`, in order, each included independently at this `rate`."""
        if rate >= 1:
            return np.arange(count)
        # The gaps between included numbers are geometric, so the others cost no draw.
        found = np.full(1, -1)
        expected = count * rate
        while found[-1] < count:
            draws = 1 - self.uniform(math.ceil(expected + 4 * math.sqrt(expected)) + 1)
            gaps = np.minimum(np.log(draws) / math.log1p(-rate), count).astype(np.int64) + 1
            found = np.concatenate([found, found[-1] + gaps.cumsum()])
        return found[1 : np.searchsorted(found, count)]

    def discrete_gaussian(self, count: int, deviation: float) -> NDArray[np.int64]:
        """Whole numbers k, each with a probability in proportion to exp(-k^2 / 2 deviation^2).

        They are found by rejection from a discrete Laplace distribution (Canonne et al. 2020).
        """
        scale = math.floor(deviation) + 1
        found = np.empty(0, np.int64)
        while len(found) < count:
            tries = math.ceil(2.2 * (count - len(found))) + 16
            low, high, chance = self.uniform(3 * tries).reshape(3, tries)
            remainder, is_negative = np.divmod((2 * scale * low).astype(np.int64), 2)
            size = remainder + scale * (-np.log1p(-high)).astype(np.int64)
            surprise = remainder / scale + (size / deviation - deviation / scale) ** 2 / 2
            is_kept = (chance < np.exp(-surprise)) & ((size > 0) | (is_negative == 0))
            found = np.append(found, (size * (1 - 2 * is_negative))[is_kept])
        return found[:count]


class SeededRandomness(Randomness):
    """The same on every device, and no secret from anyone with the scenario: for simulations."""

    def __init__(self, key: int) -> None:
        self._numpy = np.random.Generator(np.random.PCG64(key))
        self._torch = torch.Generator().manual_seed(key)

    def uniform(self, count: int) -> NDArray[np.float64]:
        return self._numpy.random(count)

    def add_noise(self, tensor: Tensor, deviation: float) -> None:
        noise = torch.randn(tensor.shape, dtype=tensor.dtype, generator=self._torch)
        tensor.add_(noise.to(tensor.device), alpha=deviation)


class SystemRandomness(Randomness):
    """From the operating system's cryptographic generator. Nothing of it is stored."""

    def uniform(self, count: int) -> NDArray[np.float64]:
        bits = np.frombuffer(os.urandom(8 * count), np.uint64) >> np.uint64(12)
        return (bits + 0.5) / 2**52

    def add_noise(self, tensor: Tensor, deviation: float) -> None:
        # Added in float64 and then rounded, because a float32 Gaussian has gaps between its values.
        noise = torch.special.ndtri(torch.from_numpy(self.uniform(tensor.numel())))
        tensor.copy_(noise.to(tensor.device).view(tensor.shape).mul_(deviation).add_(tensor))
