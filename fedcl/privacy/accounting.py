"""From noise to epsilon and back, by Opacus's analysis of Rényi differential privacy (RDP)."""

import warnings
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcl.core.libraries import lone_module

ACCOUNTANT = "rdp"
ORDERS = [
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *range(12, 64),
    # Opacus's own orders end here, and with them it can prove no epsilon below about 0.1.
    *(64, 96, 128, 192, 256, 384, 512, 768, 1024),
]
_MOST_NOISE = 1e6


class Releases(NamedTuple):
    """Some steps of the Gaussian mechanism, each on a Poisson sample."""

    noise_multiplier: float
    sampling_rate: float
    steps: int


@lru_cache(maxsize=4096)
def epsilon_of(history: tuple[Releases, ...], delta: float) -> float:
    """What all these releases together spend."""
    if not history:
        return 0.0
    rdp = sum(_rdp_of_a_step(noise, rate) * steps for noise, rate, steps in history)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")  # The bound holds all the same.
        epsilon, _ = _analysis().get_privacy_spent(orders=ORDERS, rdp=rdp, delta=delta)
    return max(0.0, float(epsilon))


@lru_cache(maxsize=256)
def noise_for(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """A noise multiplier with which these steps spend at least 99.8% of `epsilon`, and no more
    than all of it. Raises ValueError if there is none.

    The bisection tries the values that Opacus's `get_noise_multiplier` tries, and ends as it does.
    """

    def spent(noise: float) -> float:
        return epsilon_of((Releases(noise, sampling_rate, steps),), delta)

    low = 0.0
    high = 20.0
    while spent(high) > epsilon:
        high *= 2
        if high > _MOST_NOISE:
            raise ValueError(f"no noise keeps {steps} steps within an epsilon of {epsilon}")
    while epsilon - spent(high) > epsilon / 500:
        middle = (low + high) / 2
        if spent(middle) < epsilon:
            high = middle
        else:
            low = middle
    return high


@lru_cache(maxsize=4096)
def _rdp_of_a_step(noise_multiplier: float, sampling_rate: float) -> NDArray[np.float64]:
    """The RDP at each order. It is slow to compute, and a run asks for it in every round."""
    rdp: NDArray[np.float64] = _analysis().compute_rdp(
        q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS
    )
    return rdp


@cache
def _analysis() -> Any:
    """The module `opacus.accountants.analysis.rdp`, which needs only NumPy and SciPy.

    An import would first load the rest of Opacus, and with it torch's compiler.
    """
    return lone_module("opacus.accountants.analysis.rdp")
