import numpy as np
import pytest

from fedcl.core.errors import InputError
from fedcl.schedule import SAMPLERS, Candidates, Participation
from fedcl.schedule.schedules import Async, Sync

CANDIDATES = Candidates(
    clients=np.array([2, 5, 7, 9]),
    rows=np.array([10, 30, 60, 0]),
    last_job=np.array([4, -1, 1, -1]),
    last_loss=np.array([3.0, 2.0, 1.0, np.inf]),
)


def shares(sampler):
    draw, sampler = np.random.default_rng(0), SAMPLERS.build(sampler)
    chosen = np.concatenate([sampler.choose(CANDIDATES, 1, draw) for _ in range(2000)])
    return [(chosen == client).mean() for client in CANDIDATES.clients]


@pytest.mark.parametrize(
    ("sampler", "expected"),
    [
        ("uniform", [0.25] * 4),
        ("size", [0.1, 0.3, 0.6, 0]),
        ("round-robin", [0, 1, 0, 0]),
        # Client 2 wins whenever it is one of the two drawn: 0.1 + 0.3 x 1/7 + 0.6 x 1/4.
        ("power-of-choice", [0.293, 0.707, 0, 0]),
    ],
)
def test_how_often_each_client_is_chosen(sampler, expected):
    assert shares(sampler) == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("kind", SAMPLERS.kinds)
def test_no_client_is_chosen_twice(kind):
    for seed in range(20):
        chosen = SAMPLERS.build(kind).choose(CANDIDATES, 3, np.random.default_rng(seed))
        assert len(set(chosen) & {2, 5, 7, 9}) == len(chosen) == 3


@pytest.mark.parametrize(("fraction", "size"), [(None, 10), (0.25, 3), (0.24, 2), (0.01, 1)])
def test_a_fraction_is_rounded_to_one_client_or_more(fraction, size):
    assert SAMPLERS.build({"kind": "uniform", "fraction": fraction}).size(10) == size


@pytest.mark.parametrize(("factor", "asked"), [(1.1, 55), (1.01, 51), (3, 100)])
def test_over_selection_rounds_up(factor, asked):
    rules = Sync(over_selection=factor).rules(50, 100)  # in floats 50 x 1.1 is more than 55
    assert (rules.slots, rules.goal) == (asked, 50)


def test_by_default_as_many_train_at_once_as_a_round_samples():
    rules = Async().rules(4, 10)
    assert (rules.slots, rules.goal) == (4, 1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"join": [1]}, "clients.join: lists 1 rounds for 2"),
        ({"join": [1, 3], "leave": [None, 2]}, "client 1 leaves before it joins"),
    ],
)
def test_impossible_stays_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        Participation(**given).stays(2)
