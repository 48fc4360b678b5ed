"""Shares of noise under a secure sum: the distributed discrete Gaussian (Kairouz et al. 2021).

A site rounds its sum to a grid, and adds a discrete Gaussian with 1/h of the variance. The secure
sum adds the sites' values exactly. By the paper's Proposition 14, the noise of any h sites then has
the Rényi divergences of one Gaussian, plus a term that is 0 in float64 on so fine a grid.

The proof is for one sum of all rows. It covers neither sampled batches nor a second step, which
would start from weights that have only the site's own share of the noise.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.randomness import Randomness

GRID = 2.0**-24
LARGEST = 2.0**27
"""No value with its noise is larger. This stands in for the range that a secure sum would find."""


def share_of_deviation(mechanism: Mechanism, sensitivity: float, values: int) -> float:
    """That of one site's noise. Rounding can move two neighbouring sums apart by one step of the
    grid in each of the `values`, and so adds to the `sensitivity`."""
    rounded = sensitivity + GRID * math.sqrt(values)
    return mechanism.noise_multiplier * rounded / math.sqrt(mechanism.exposure.honest_sites)


def with_share_of_noise(
    mechanism: Mechanism, sums: Sequence[Tensor], sensitivity: float, random: Randomness
) -> list[Tensor]:
    """The sums in float64 on the grid, with this site's share of the noise."""
    values = sum(total.numel() for total in sums)
    deviation = share_of_deviation(mechanism, sensitivity, values) / GRID
    noisy = []
    for total in sums:
        noise = torch.from_numpy(random.discrete_gaussian(total.numel(), deviation))
        steps = (total.double().nan_to_num().clamp(-LARGEST / 2, LARGEST / 2) / GRID).round()
        noisy.append((steps + noise.to(total.device).view(total.shape)) * GRID)
    return noisy
