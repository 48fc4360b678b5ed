"""From noise to epsilon and back, by Opacus's two analyses.

Rényi differential privacy (RDP) always gives a bound. The privacy random variable (PRV, Gopi et al.
2021) gives a nearly exact one, within the range that its grid can resolve.
"""

import logging
import math
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedcl.core.libraries import lone_module
from fedcl.privacy.options import Accountant

ORDERS = [
    *(1 + tenths / 10 for tenths in range(1, 100)),
    *range(12, 64),
    # Opacus's own orders end here, and with them it can prove no epsilon below about 0.1.
    *(64, 96, 128, 192, 256, 384, 512, 768, 1024),
]
_MOST_NOISE = 1e6

_PRV_ERROR = 1 / 250
"""As a share of epsilon. The bound includes it."""
_PRV_POINTS = 1 << 20
_PRV_TRIALS = 12
_PRV_MOST_EPSILON = 50
_PRV_LEAST_DELTA = 1e-9


class Releases(NamedTuple):
    """Some steps of the Gaussian mechanism, each on a Poisson sample."""

    noise_multiplier: float
    sampling_rate: float
    steps: int


History = tuple[Releases, ...]


def combined(*histories: History) -> History:
    """All these releases, with one entry for each noise and rate."""
    steps: dict[tuple[float, float], int] = {}
    for noise, rate, count in (releases for history in histories for releases in history):
        steps[noise, rate] = steps.get((noise, rate), 0) + count
    return tuple(Releases(*kind, count) for kind, count in steps.items() if count)


@lru_cache(maxsize=4096)
def epsilon_of(history: History, delta: float, accountant: Accountant = "rdp") -> float:
    """What all these releases together spend."""
    if not history:
        return 0.0
    epsilon = _from_rdp(rdp_of(history), delta)
    if accountant == "rdp" or not 0 < epsilon <= _PRV_MOST_EPSILON or delta < _PRV_LEAST_DELTA:
        return epsilon
    if all(releases.sampling_rate == 1 for releases in history):
        return _without_sampling(history, delta, epsilon)
    return min(epsilon, _by_prv(history, delta, epsilon))


@lru_cache(maxsize=256)
def noise_for(
    epsilon: float,
    delta: float,
    sampling_rate: float,
    steps: int,
    *,
    beside: History = (),
    accountant: Accountant = "rdp",
) -> float:
    """A noise multiplier with which these steps, and the releases `beside` them, spend nearly all
    of `epsilon`, and no more. Raises ValueError if there is none."""

    def spent(noise: float, by: Accountant) -> float:
        return epsilon_of((Releases(noise, sampling_rate, steps), *beside), delta, by)

    # This bisection tries the values that Opacus's `get_noise_multiplier` tries. For the other
    # accountant it only finds a place to start from.
    low = 0.0
    high = 20.0 if accountant == "rdp" else 2.0
    while spent(high, "rdp") > epsilon:
        high *= 2
        if high > _MOST_NOISE:
            raise ValueError(f"no noise keeps {steps} steps within an epsilon of {epsilon}")
    while epsilon - spent(high, "rdp") > epsilon / (500 if accountant == "rdp" else 2):
        middle = (low + high) / 2
        if spent(middle, "rdp") < epsilon:
            high = middle
        else:
            low = middle
    if accountant == "rdp":
        return high
    return _lowered(high, lambda noise: spent(noise, accountant) / epsilon)


def rdp_of(history: History) -> NDArray[np.float64]:
    """The RDP of these releases at each of the `ORDERS`."""
    parts = (_rdp_of_a_step(noise, rate) * steps for noise, rate, steps in history)
    return sum(parts, np.zeros(len(ORDERS)))


@lru_cache(maxsize=16)
def rdp_limit(epsilon: float, delta: float) -> tuple[int, float]:
    """The place of the order that suits a budget, and the RDP at that order which uses it up."""
    orders = np.array(ORDERS)
    limits = epsilon - np.log1p(-1 / orders) + (math.log(delta) + np.log(orders)) / (orders - 1)
    place = int(np.argmax(limits / orders))
    return place, float(limits[place])


def _lowered(noise: float, share_spent: Callable[[float], float]) -> float:
    """A lower noise that spends nearly all of the budget, by secant steps, since each trial is
    slow. Trials are rounded, so that the last bits of a machine's arithmetic do not count."""
    best = noise
    tried = {noise: math.log(share_spent(noise))}
    slope = -1.0
    for _ in range(_PRV_TRIALS):
        step = min(max((math.log(0.999) - tried[noise]) / slope, -0.7), 0.7)
        trial = float(f"{noise * math.exp(step):.5g}")
        if trial in tried:
            break
        tried[trial] = math.log(share_spent(trial))
        if tried[trial] <= 0:
            best = min(best, trial)
        if math.log(0.998) <= tried[trial] <= 0:
            break
        slope = min((tried[trial] - tried[noise]) / math.log(trial / noise), -0.5)
        noise = trial
    return best


def _from_rdp(rdp: NDArray[np.float64], delta: float) -> float:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")  # The bound holds all the same.
        epsilon, _ = _analysis().get_privacy_spent(orders=ORDERS, rdp=rdp, delta=delta)
    return max(0.0, float(epsilon))


def _without_sampling(history: History, delta: float, most: float) -> float:
    """Such releases are together one Gaussian, whose curve is known (Balle and Wang 2018)."""
    from scipy.optimize import brentq
    from scipy.special import ndtr

    mu = math.sqrt(sum(steps / noise**2 for noise, _, steps in history))

    def excess(epsilon: float) -> float:
        below, above = ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return float(below - math.exp(epsilon) * above) - delta

    return float(brentq(excess, 0, most)) if excess(0) > 0 > excess(most) else most


def _by_prv(history: History, delta: float, most: float) -> float:
    """Infinite where Opacus finds that its grid is not exact enough."""
    accountant = _prv_accountant()()
    accountant.history = list(history)
    # Opacus's grid spans about twice epsilon + 3 on each side, with a mesh that follows the error.
    mesh = 4 * (most + 3) / _PRV_POINTS
    steps = sum(releases.steps for releases in history)
    error = max(_PRV_ERROR * most, mesh * math.sqrt(steps * math.log(12_000 / delta) / 2))
    try:
        with warnings.catch_warnings(action="ignore"):
            found = float(accountant.get_epsilon(delta, eps_error=error))
    except (ValueError, RuntimeError):
        return math.inf
    return found if found > 0 else math.inf


@lru_cache(maxsize=4096)
def _rdp_of_a_step(noise_multiplier: float, sampling_rate: float) -> NDArray[np.float64]:
    """The RDP at each order. It is slow to compute, and a run asks for it in every round."""
    rdp: NDArray[np.float64] = _analysis().compute_rdp(
        q=sampling_rate, noise_multiplier=noise_multiplier, steps=1, orders=ORDERS
    )
    return rdp


@cache
def _prv_accountant() -> Any:
    """Importing Opacus gives the root logger a handler, unless it has one already."""
    placeholder = logging.NullHandler()
    logging.root.addHandler(placeholder)
    try:
        from opacus.accountants import PRVAccountant
    finally:
        logging.root.removeHandler(placeholder)
    return PRVAccountant


@cache
def _analysis() -> Any:
    """The module `opacus.accountants.analysis.rdp`, which needs only NumPy and SciPy.

    An import would first load the rest of Opacus, and with it torch's compiler.
    """
    return lone_module("opacus.accountants.analysis.rdp")
