"""The heads that come from sums, against scikit-learn and NumPy on the pooled rows."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

import fedcl
from fedcl.methods import Server
from fedcl.scenario import load_scenario
from fedcl.strategies import ccvr
from fedcl.strategies.shared import triangle
from fedcl.testing.federation import Federation

DIGITS = {
    "data": {"kind": "digits", "test_fraction": 0.6},
    "tasks": {"kind": "split", "count": 5},
    "clients": {"count": 3},
    "model": "linear",
    "training": {"dtype": "float64"},
    "schedule": {"rounds_per_task": 1},
    "evaluation": {"every": "end"},
}
DIVISIONS = {
    "pooled": {"tasks": "single", "clients.count": 1},
    "skewed": {"clients": {"count": 7, "partition": {"kind": "dirichlet", "alpha": 0.1}}},
    "own orders": {"tasks.order": "per-client", "schedule.rounds_per_task": 2},
    "a task recurs": {"tasks.order": [[4, 0, 4, 1, 2, 3]] * 3},
    "drop-outs": {"clients.dropout": 0.2, "schedule.rounds_per_task": 7},
}


def play(strategy, keys=()):
    return Federation(load_scenario(DIGITS | {"strategy": strategy}, overrides=dict(keys))).play()


def pooled_rows(run):
    streams = run.runtime.executor.context.streams
    orders = enumerate(streams.roster.orders)
    held = [streams.rows(c, p, "train") for c, order in orders for p in range(len(order))]
    rows = np.unique(np.concatenate(held))
    return streams.fetch(rows, 0 * rows)[0].flatten(1).numpy(), streams.labels(rows)


def ridge(h, y, strength=None):
    strength = strength or 0.1 * (h**2).sum(1).mean()
    return Ridge(strength, fit_intercept=False).fit(h, np.eye(10)[y]).coef_


@pytest.mark.parametrize("division", DIVISIONS)
def test_each_head_is_that_of_the_pooled_rows(division):
    run = play("fedncm", DIVISIONS[division])
    x, y = pooled_rows(run)
    assert len(x) == 1797 - round(0.6 * 1797)
    means = np.stack([x[y == label].mean(0) for label in range(10)])
    weights = run.coordinator.state.weights
    assert weights["head.weight"].numpy() == pytest.approx(
        means / np.hypot.reduce(means, 1)[:, None]
    )
    assert not weights["head.bias"].any()

    weights = play({"kind": "fed3r", "ridge": 0.5}, DIVISIONS[division]).coordinator.state.weights
    solved = ridge(np.c_[x, np.ones(len(x))], y, 0.5)
    solved /= np.linalg.norm(solved[:, :-1], axis=1, keepdims=True)
    assert np.c_[weights["head.weight"], weights["head.bias"]] == pytest.approx(solved, abs=1e-9)

    run = play({"kind": "ranpac", "projection": 100}, DIVISIONS[division])
    projection = run.resolved.layout.initial()["ranpac.projection"].numpy()
    assert (projection.mean(), projection.std()) == pytest.approx((0, 1), abs=0.04)
    solved = ridge(np.maximum(x @ projection, 0), y)
    assert run.coordinator.state.weights["ranpac.head"].numpy() == pytest.approx(solved, abs=1e-9)


def test_a_client_uploads_one_triangle_for_each_task_and_is_sent_only_the_head():
    keys = {"schedule.rounds_per_task": 3, "training.dtype": "float32"}
    messages = play({"kind": "ranpac", "projection": 100}, keys).tables["messages"]
    sizes = {"gram": 4 * 100 * 101 // 2, "class_sums": 4 * 2 * 100, "weights": 4 * 10 * 100}
    for part, size in sizes.items():
        sent = [row["bytes"] for row in messages if row["part"] == part]
        assert len(sent) == 3 * 5
        assert size < min(sent) <= max(sent) < size + 400  # and their names and shapes


def test_a_saved_ranpac_predicts_by_its_projection_and_head(tmp_path):
    strategy = {"kind": "ranpac", "projection": 100}
    result = fedcl.run(DIGITS | {"strategy": strategy}, tmp_path / "run")
    run = play(strategy)
    (x, y), projection = pooled_rows(run), run.resolved.layout.initial()["ranpac.projection"]
    h = np.maximum(x @ projection.numpy(), 0)
    found = result.model()(torch.from_numpy(x).view(-1, 1, 8, 8))
    assert found.detach().numpy() == pytest.approx(h @ ridge(h, y).T, abs=1e-8)


@pytest.mark.parametrize("side", [1, 2, 5, 6])
def test_a_packed_triangle_solves_as_the_whole_matrix_does(side):
    rows, targets = torch.randn(2, 4, side, generator=torch.Generator().manual_seed(0)).double()
    packed = torch.zeros(triangle.triangle_size(side), dtype=torch.float64)
    for part in rows.split(3):
        triangle.add_gram(packed, part)
    whole = rows.T @ rows
    assert torch.allclose(packed[triangle.diagonal(packed)], whole.diagonal())
    expected = targets @ torch.linalg.inv(whole + 0.3 * torch.eye(side, dtype=torch.float64))
    assert torch.allclose(triangle.solve(packed, 0.3, targets), expected)
    assert triangle.solve(-packed, 1e-3, targets) is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"learner": "ewc"}, "takes no training step"),
        ({"schedule.kind": "async"}, "only works under sync"),
        ({"strategy.projection": 10**6}, "GB to be solved"),
        ({"training.class_weights": "balanced"}, "counts each row once"),
    ],
)
def test_what_it_cannot_do_is_refused(keys, words):
    with pytest.raises(fedcl.InputError, match=words):
        play({"kind": "ranpac", "projection": 8}, keys)


def test_malformed_sums_are_rejected():
    run = play("fed3r", {"tasks": "single"})
    strategy, layout = run.resolved.strategy, run.resolved.layout
    sums = {"outputs": torch.tensor([0, 3]), "rows": torch.tensor([2, 1])}
    sums["sums"] = torch.zeros(2, 65, dtype=torch.float64)
    gram = {"gram": torch.zeros(65 * 33, dtype=torch.float64)}
    server = Server({}, 3, layout=layout)
    assert strategy.fault(server, {"class_sums": sums, "gram": gram}) is None
    assert "gram" in strategy.fault(server, {"class_sums": sums})
    for name, wrong in [
        ("outputs", [0, 10]),
        ("outputs", [3, 3]),
        ("rows", [2, 0]),
        ("sums", [1.0]),
    ]:
        payload = {"class_sums": sums | {name: torch.tensor(wrong)}, "gram": gram}
        assert "class_sums" in strategy.fault(server, payload)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
def test_ccvr_pools_each_class_and_so_keeps_the_classes_that_fedavg_forgets(covariance):
    keys = DIVISIONS["skewed"] | {"schedule.rounds_per_task": 2}
    run = play({"kind": "ccvr", "covariance": covariance, "steps": 30, "lr": 0.01}, keys)
    (x, y), state = pooled_rows(run), run.coordinator.state
    totals = {
        n: own + state.strategy_state["past"][n]
        for n, own in state.strategy_state["current"].items()
    }
    means, roots = ccvr.gaussians(totals)
    for label in range(10):
        own, root = x[y == label], roots[label].numpy()
        assert means[label].numpy() == pytest.approx(own.mean(0))
        found, wanted = (
            (root @ root.T, np.cov(own.T)) if root.ndim == 2 else (root**2, own.var(0, ddof=1))
        )
        assert found == pytest.approx(wanted, abs=1e-9)

    def accuracy(weights):
        return (
            (x @ weights["head.weight"].numpy().T + weights["head.bias"].numpy()).argmax(1) == y
        ).mean()

    assert (
        accuracy(state.weights)
        > 0.85
        > 0.5
        > accuracy(play("fedavg", keys).coordinator.state.weights)
    )
