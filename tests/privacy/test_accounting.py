"""Epsilon and noise, against the values that Opacus and dp-accounting publish in their tests."""

import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from scipy import stats

from fedcl.privacy.accounting import ORDERS, Releases, epsilon_of, noise_for
from fedcl.privacy.randomness import SeededRandomness, SystemRandomness


@pytest.mark.parametrize(
    ("releases", "delta", "epsilon"),
    [
        ((1.5, 0.04, 2250), 1e-5, 7.32911117143),
        ((1, 1, 1), 1e-5, 4.72851),
        ((1, 1, 100), 1e-5, 96.1163),
        ((4.530877117, 1, 1), 1e-6, 1),
    ],
)
def test_epsilon_has_its_reference_value(releases, delta, epsilon):
    assert epsilon_of((Releases(*releases),), delta) == pytest.approx(epsilon, rel=2e-5)


def test_the_noise_for_a_budget_has_its_reference_value_and_keeps_within_it():
    noise = noise_for(8, 1e-5, 0.04, 2000)
    assert noise == pytest.approx(1.3562, abs=0.01)
    assert 7.98 < epsilon_of((Releases(noise, 0.04, 2000),), 1e-5) <= 8


def test_epsilon_and_noise_have_the_bits_that_opacus_gives():
    accountant = RDPAccountant()
    assert ORDERS[: len(accountant.DEFAULT_ALPHAS)] == accountant.DEFAULT_ALPHAS
    accountant.history = [Releases(1.1, 0.02, 300), Releases(3, 1, 7), Releases(1.1, 0.02, 5)]
    theirs = accountant.get_epsilon(1e-6, alphas=ORDERS)
    assert epsilon_of(tuple(accountant.history), 1e-6) == theirs
    for epsilon, steps in ((3, 10), (0.2, 400)):  # The second needs more than the first guess.
        theirs = get_noise_multiplier(
            target_epsilon=epsilon,
            target_delta=1e-5,
            sample_rate=1,
            steps=steps,
            epsilon_tolerance=epsilon / 500,
            alphas=ORDERS,
        )
        assert noise_for(epsilon, 1e-5, 1, steps) == theirs


@pytest.mark.parametrize("random", [SeededRandomness(0), SystemRandomness()])
def test_noise_is_gaussian_and_a_sample_takes_each_row_by_itself(random):
    random.add_noise(noise := torch.ones(20_000), 3)
    assert stats.kstest(noise, stats.norm(1, 3).cdf).pvalue > 1e-9
    drawn = np.zeros(200_000)
    drawn[random.poisson_sample(len(drawn), 0.1)] = 1
    sizes = drawn.reshape(-1, 50).sum(1)  # A sample of a fixed size would have no variance.
    assert (sizes.mean(), sizes.var()) == pytest.approx((50 * 0.1, 50 * 0.1 * 0.9), rel=0.15)


@pytest.mark.parametrize(
    ("releases", "delta", "published"),
    [
        (Releases(1.5, 0.04, 2249), 1e-5, 6.7773957),  # from Opacus's own tests
        (Releases(1, 1, 1), 1e-5, 4.37718),
        (Releases(3**0.5, 1, 3), 0.126936, 1),
    ],
)
def test_the_tighter_accountant_gives_published_values(releases, delta, published):
    assert epsilon_of((releases,), delta, "prv") == pytest.approx(published, rel=0.004)


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(8, 0.04, 2000), (0.1, 0.05, 40), (90, 0.1, 9)]
)
def test_the_tighter_accountant_never_needs_more_noise(epsilon, rate, steps):
    noise = noise_for(epsilon, 1e-5, rate, steps, accountant="prv")
    assert noise <= noise_for(epsilon, 1e-5, rate, steps)
    assert 0.998 <= epsilon_of((Releases(noise, rate, steps),), 1e-5, "prv") / epsilon <= 1
