"""Flower's own strategies, driven by fedcl."""

import math

import pytest

from fedcl import InputError
from tests.training.rig import Federation, assert_agree, counted, play, scenario


def adding(kind, amounts):
    """Weights start at 0, and in each round every client adds its amount to all of them."""
    learner = {"kind": "methods:Adds", "amounts": amounts}
    order = [[0]] * len(amounts)
    return Federation(counted([20], order, model="nets:zeros", learner=learner, strategy=kind))


def test_stock_fedadam_keeps_its_moments_between_rounds():
    eta, b1, b2, tau = 0.1, 0.9, 0.99, 0.001
    options = {"eta": eta, "beta_1": b1, "beta_2": b2, "tau": tau}
    run, x, m, v = adding({"kind": "flower:FedAdam", **options}, [2, 4]), 0, 0, 0
    for t in (1, 2):
        m, v = b1 * m + (1 - b1) * 3, b2 * v + (1 - b2) * 3**2
        # Flower corrects the bias as for step t + 1.
        x += eta * math.sqrt(1 - b2 ** (t + 1)) / (1 - b1 ** (t + 1)) * m / (math.sqrt(v) + tau)
        assert run.play(t).weights["weight"].unique().tolist() == pytest.approx([x])


def test_stock_krum_takes_the_update_nearest_to_its_neighbours():
    run = adding({"kind": "flower:Krum", "num_malicious_nodes": 1}, [1, 2, 3, 7, 1000])
    assert run.play(1).weights["weight"].unique().tolist() == pytest.approx([2])


def test_stock_fedavg_is_ours():
    model = {"kind": "mlp", "hidden": [4], "batch_norm": True}
    ours, stock = (play(scenario(strategy=k, model=model)) for k in ("fedavg", "flower:FedAvg"))
    assert_agree(ours, stock, 1e-12)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"strategy": "flower:FedAdem"}, "flower:FedAdam"),
        ({"strategy": {"kind": "flower:FedAdam", "beta1": 0.5}}, "beta_1"),
        ({"strategy": "flower:Krum", "schedule": {"kind": "async"}}, "only works under sync"),
    ],
)
def test_a_mistake_with_a_stock_strategy_is_refused(sections, message):
    with pytest.raises(InputError, match=message):
        Federation(scenario(**sections))
