"""From noise to epsilon and back, by Opacus's accountant for Rényi differential privacy (RDP)."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, NamedTuple

ACCOUNTANT = "rdp"
_HIGH_ORDERS = [64, 96, 128, 192, 256, 384, 512, 768, 1024]
"""Opacus's own orders end at 63, with which it can prove no epsilon below about 0.1."""


class Releases(NamedTuple):
    """Some steps of the Gaussian mechanism, each on a Poisson sample."""

    noise_multiplier: float
    sampling_rate: float
    steps: int


@lru_cache(maxsize=4096)
def epsilon_of(history: tuple[Releases, ...], delta: float) -> float:
    """What all these releases together spend."""
    with _opacus() as (accountants, orders):
        accountant = accountants.create_accountant(ACCOUNTANT)
        accountant.history = list(history)
        return max(0.0, float(accountant.get_epsilon(delta, alphas=orders)))


@lru_cache(maxsize=256)
def noise_for(epsilon: float, delta: float, sampling_rate: float, steps: int) -> float:
    """A noise multiplier with which these steps spend at least 99.8% of `epsilon`, and no more
    than all of it. Raises ValueError if there is none."""
    with _opacus() as (accountants, orders):
        found = accountants.utils.get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=delta,
            sample_rate=sampling_rate,
            steps=steps,
            accountant=ACCOUNTANT,
            epsilon_tolerance=epsilon / 500,
            alphas=orders,
        )
    return float(found)


@contextmanager
def _opacus() -> Iterator[tuple[Any, list[float]]]:
    """Opacus's accountants and the orders to use. Only a private run pays for the import."""
    # On import it configures Python's root logger, unless that has a handler.
    logging.root.addHandler(handler := logging.NullHandler())
    try:
        import opacus.accountants.utils
    finally:
        logging.root.removeHandler(handler)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Optimal order is the")  # The bound holds all the same.
        yield opacus.accountants, opacus.accountants.RDPAccountant.DEFAULT_ALPHAS + _HIGH_ORDERS
