"""Flower's own strategies, driven by fedcl."""

import math

import pytest
import torch

from fedcl import InputError
from fedcl.methods import Server, Update
from fedcl.network import WEIGHTS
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


@pytest.mark.parametrize(
    ("kind", "options", "variance"),
    [
        ("FedMedian", {}, 4),
        ("FedTrimmedAvg", {"beta": 0.2}, (2 + 3 + 4 + 5 + 6) / 5),
        ("Krum", {"num_malicious_nodes": 1}, 3.5),
        ("MultiKrum", {"num_malicious_nodes": 1, "num_nodes_to_select": 6}, 3.5),
        ("Bulyan", {"num_malicious_nodes": 1}, 3.5),
    ],
)
@pytest.mark.slow
def test_a_robust_merge_shuts_out_faulty_statistics(kind, options, variance):
    model = {"kind": "mlp", "hidden": [4], "batch_norm": True}
    run = Federation(scenario(strategy={"kind": f"flower:{kind}", **options}, model=model))
    [name] = [name for name in run.weights if name.endswith("running_var")]
    counter = name.replace("running_var", "num_batches_tracked")
    uploads = [
        run.weights | {name: run.weights[name] * value, counter: torch.tensor(value)}
        for value in (10**6, 1, 2, 3, 4, 5, 6)
    ]
    updates = [Update(n, {WEIGHTS: weights}, examples=1) for n, weights in enumerate(uploads)]
    server = Server(run.weights, clients=7, layout=run.resolved.layout)
    merged = run.resolved.strategy.merge(server, updates).weights
    # Krum and Bulyan may break the tie between 3 and 4 either way.
    slack = 0.5 if kind in ("Krum", "Bulyan") else 1e-9
    assert merged[name].tolist() == pytest.approx([variance] * 4, abs=slack)
    assert merged[counter] == 4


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
