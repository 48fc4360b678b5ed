"""The defining step of each learner whose network grows, and what it achieves on small data."""

import csv
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from torch.nn import functional

import fedcl
from fedcl.client.round import ClientRound
from fedcl.learners.growth.chain import Chain, activation, random_units
from fedcl.learners.growth.den import split, unselected
from fedcl.learners.growth.senn import gains, layer_stats, unbiased_gains
from fedcl.methods import Sample
from fedcl.objectives.classification import Classification
from fedcl.scenario import load_scenario
from fedcl.testing import Contract
from fedcl.testing.federation import Federation

DEEP = {"model.hidden": [12, 8], "tasks.order": [[0, 1, 2]] * 3}


def digits(learner, keys=None, strategy="fedavg"):
    return Federation(Contract(learner=learner, strategy=strategy).scenario(DEEP, keys))


def puzzle(data, learner, hidden, rounds):
    scenario = {
        "base": str(Path(__file__).parents[1] / "own_code"),
        "data": f"puzzles:{data}",
        "clients": {"count": 1},
        "strategy": "local",
        "learner": learner,
        "model": {"kind": "mlp", "hidden": hidden},
        "training": {"optimizer": "adam", "lr": 0.05, "steps": 20, "batch_size": "full"},
        "schedule": {"rounds_per_task": rounds},
        "evaluation": {"every": "end"},
    }
    return Federation(load_scenario(scenario))


def view(run, client=0):
    """What the learner would see of a client in the next round."""
    worker, number = run.runtime.executor.worker, run.coordinator.state.round + 1
    state = run.runtime.store.get(client)
    return ClientRound(worker.context, client, state, number).view(1)


def outputs(run, weights, x):
    return run.resolved.learner.forward(view(run).net(), weights, x)


def growth(run):
    return run.resolved.learner.tables(view(run))["growth"]


@pytest.mark.parametrize("strategy", ["local", "fedavg", "fedprox"])
def test_pnn_leaves_the_outputs_of_old_tasks_exactly_as_they_were(strategy):
    run = digits("pnn", {"model.dropout": 0.2}, strategy).play(2)
    x = view(run).examples().x
    first = outputs(run, run.models()["0"], x)
    second = outputs(run, run.play(4).models()["0"], x)
    models = run.play().models()
    assert torch.equal(outputs(run, models["0/0"], x), first)
    assert torch.equal(outputs(run, models["0/1"], x), second)
    assert not torch.equal(first, second)


def test_pnn_computes_its_equation_and_trains_its_adapters():
    run = digits("pnn", {"model.hidden": [12]}).play(3)
    earlier, w = view(run).weights, view(run.play(4)).weights
    x = view(run).examples().x.flatten(1)
    c = {name.removeprefix("column1/"): t for name, t in w.items() if "/" in name}
    old = (x @ w["fc1.weight"].T + w["fc1.bias"]).relu()
    new = (x @ c["fc1.weight"].T + c["fc1.bias"]).relu()
    adapted = (c["head.alpha"] * old @ c["head.V.weight"].T + c["head.V.bias"]).relu()
    expected = new @ c["head.weight"].T + c["head.bias"] + adapted @ c["head.U.weight"].T
    torch.testing.assert_close(outputs(run, w, x), expected)
    assert not any(torch.equal(earlier[f"column1/{name}"], c[name]) for name in c)


@pytest.mark.parametrize(
    ("learner", "hidden"),
    [
        ({"kind": "dnc", "window": 1, "slope": 1}, [3]),
        ({"kind": "gradmax", "every": 1, "units": 1}, [3, 3]),
        ({"kind": "senn", "every": 1}, [2]),
        ({"kind": "senn", "every": 1}, []),
    ],
)
def test_growing_keeps_the_function_and_the_new_part_then_learns(learner, hidden):
    run = puzzle("Moons", learner, hidden, 2).play(1)
    before, x = view(run), view(run).examples().x
    grown = run.resolved.learner.start_round(before).weights
    assert sum(map(torch.numel, grown.values())) > sum(map(torch.numel, before.weights.values()))
    gap = outputs(run, grown, x) - outputs(run, before.weights, x)
    assert gap.abs().max() < 1e-5

    trained, without = view(run.play()).weights, {}
    for name, tensor in grown.items():  # the trained network, with what is new as it was added
        old = tuple(map(slice, before.weights[name].shape)) if name in before.weights else slice(0)
        without[name] = tensor.clone()
        without[name][old] = trained[name][old]
    y = before.examples().y
    loss = [functional.cross_entropy(outputs(run, w, x), y) for w in (trained, without)]
    assert loss[0] < 0.95 * loss[1]


def test_dnc_solves_parity_from_one_unit_and_then_stops():
    run = puzzle("Parity", {"kind": "dnc", "window": 1}, [1], 20).play()
    assert run.scores() == [1]
    assert [row["widths"] for row in growth(run)][:3] == ["1", "2", "3"]
    assert growth(run)[-1]["round"] < 16
    assert puzzle("Parity", {"kind": "dnc", "max_width": 1}, [1], 5).play().scores() < [0.8]


@pytest.mark.parametrize(
    ("history", "cutoff", "grows"),
    [([10, 1.4, 1.2], 0, True), ([10, 1.6, 1], 0, False), ([1], 0, False), ([1, 1], 9, False)],
)
def test_dnc_grows_by_the_fall_of_the_loss_over_its_window(history, cutoff, grows):
    """The history is in multiples of the present loss: (1.4 - 1) / 10 is under the slope 0.05."""
    run = puzzle("Parity", {"kind": "dnc", "cutoff": cutoff}, [1], 2).play(1)
    client, rows = view(run), view(run).examples()
    now = float(functional.cross_entropy(client.net()(client.weights, rows.x), rows.y))
    client = run.resolved.learner.start_round(client.remember(errors=[now * h for h in history]))
    assert len(client.weights["fc1.bias"]) == 1 + grows


def test_gradmax_gives_new_units_a_larger_gradient_than_random_weights_do():
    run = digits({"kind": "gradmax", "units": 2, "every": 1}, {"model.hidden": [12, 8]}).play(1)
    client, rows = view(run), view(run).examples()
    chain = run.resolved.learner.chain(client.layout)
    grown = run.resolved.learner.grow(chain, client.weights, "fc1", 2, rows)
    norm = 0.5 * client.weights["fc2.weight"].norm(dim=0).mean()
    torch.testing.assert_close(grown["fc2.weight"][:, 12:].norm(dim=0), norm.expand(2))

    def gradient(weights):
        def loss(own):
            return functional.cross_entropy(client.net()(own, rows.x) + rows.closed, rows.y)

        return torch.func.grad(loss)(weights)["fc1.weight"][12:].norm()

    draws = torch.randn(20, 8, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    at_random = [
        gradient(grown | {"fc2.weight": torch.cat([client.weights["fc2.weight"], q * norm], 1)})
        for q in torch.linalg.qr(draws).Q
    ]
    assert gradient(grown) > max(at_random) > 0


def test_senn_adds_a_layer_on_two_moons_and_stops_by_itself():
    run = puzzle("Moons", "senn", [], 16).play()
    assert [row["widths"] for row in growth(run)][:2] == ["", "2"]
    assert growth(run)[-1]["round"] <= 8
    assert growth(run)[-1]["parameters"] < 100
    assert run.scores() > [0.97]


def test_senns_score_is_least_squares_and_its_gain_a_lower_bound():
    """At the head G is the identity, so eta is the part of g that a regression explains."""
    draw = np.random.default_rng(0)
    x, y = (
        torch.from_numpy(draw.normal(size=(4000, 3))),
        torch.from_numpy(draw.integers(0, 2, 4000)),
    )
    y = torch.where(x[:, 0] > 1, 1, y)
    head = {f"head.{name}": t for name, t in random_units(2, 3, draw, x).items()}
    rows = Sample(x, y, x.new_zeros(4000, 2))
    score = layer_stats(Chain(("head",), {}, Classification()), head, rows, 1e-9, draw)["head"]
    g = (x @ head["head.weight"].T + head["head.bias"]).softmax(1) - functional.one_hot(y)

    def explained(*columns):
        a = np.column_stack([x, np.ones(4000), *columns])
        return np.square(a @ np.linalg.lstsq(a, g.numpy())[0]).sum() / 4000

    feature = activation(x[:, :1] - 1, None)
    assert score.eta == pytest.approx(explained(), rel=0.05)  # G = I, up to the probe's noise
    gain = float(gains(feature, score.residual))
    assert 0.5 < gain / (explained(feature) - explained()) < 1


def test_senn_sees_no_gain_in_noise():
    features, residual = torch.from_numpy(np.random.default_rng(0).normal(size=(2, 20, 400)))
    assert float(gains(features, residual).mean()) == pytest.approx(400 / 20, rel=0.05)
    assert abs(unbiased_gains(features, residual, features.square().mean(0)).mean()) < 0.5


def test_den_selects_what_reaches_the_tasks_outputs():
    weights = {
        "head.weight": torch.tensor([[1.0, 0], [0, 1]]),
        "fc2.weight": torch.tensor([[0.0, 1, 0], [1, 0, 1]]),
        "fc1.weight": torch.ones(3, 2),
    }
    masks = unselected(
        Chain(("fc1", "fc2", "head"), {}, Classification()), weights, torch.tensor([True, False])
    )
    assert (~masks["fc2.weight"]).int().tolist() == [[0, 1, 0], [0, 0, 0]]
    assert (~masks["fc1.weight"]).int().tolist() == [[0, 0], [1, 1], [0, 0]]


def test_den_splits_a_unit_that_drifted():
    old = {"fc1.weight": torch.tensor([[1.0], [2]]), "fc1.bias": torch.zeros(2)}
    now = {"fc1.weight": torch.tensor([[1.25], [3]]), "fc1.bias": torch.tensor([0.0, 4])}
    now["head.weight"] = torch.tensor([[5.0, 6], [7, 8]])
    own = torch.tensor([False, True])
    found = split(
        Chain(("fc1", "head"), {}, Classification()), now, old, "fc1", own, drift=0.5, most=9
    )
    assert found["fc1.weight"].tolist() == [[1.25], [2], [3]]
    assert found["fc1.bias"].tolist() == [0, 0, 4]
    assert found["head.weight"].tolist() == [[5, 6, 0], [7, 0, 8]]


@pytest.mark.parametrize(
    ("options", "widths"),
    [({}, "15 11"), ({"tolerance": 9}, "12 8"), ({"group_sparsity": 99}, "12 8")],
)
def test_den_expands_when_the_loss_is_high_and_drops_unused_units(options, widths):
    run = digits({"kind": "den", "units": 3, "splits": 0, "steps": 3, **options}).play(4)
    assert growth(run)[-1]["widths"] == widths
    assert len(run.models()["0/0"]["fc1.bias"]) == 12


def test_den_beats_fine_tuning_with_fewer_parameters_than_pnn():
    def play(learner):
        scenario = {
            "data": "digits",
            "tasks": {"kind": "permuted", "count": 3, "setting": "task"},
            "clients": {"count": 1},
            "learner": learner,
            "model": {"kind": "mlp", "hidden": [24, 24]},
            "training": {"optimizer": "adam", "lr": 0.02, "steps": 80},
            "schedule": {"rounds_per_task": 1},
            "evaluation": {"every": "end"},
        }
        return Federation(load_scenario(scenario)).play()

    den = play({"kind": "den", "units": 4, "splits": 4, "steps": 60, "lr": 0.02})
    assert fmean(den.scores()) > fmean(play("finetune").scores()) + 0.1
    assert growth(den)[-1]["parameters"] < growth(play("pnn"))[-1]["parameters"] / 2


@pytest.mark.parametrize("learner", ["pnn", {"kind": "gradmax", "units": 1}])
def test_a_run_folder_has_the_growth_and_models_that_load(learner, tmp_path):
    result = fedcl.run(Contract(learner=learner).scenario(DEEP), tmp_path / "run")
    with (tmp_path / "run" / "growth.csv").open(encoding="utf-8-sig") as file:
        rows = [row for row in csv.DictReader(file) if row["client"] == "0"]
    assert [row["round"] for row in rows] == ["1", "3", "5"]
    assert int(rows[0]["parameters"]) == 65 * 12 + 13 * 8 + 9 * 10
    assert rows[-1]["widths"] == ("36 24" if learner == "pnn" else "14 10")
    assert result.model(client=0, task=0)(torch.zeros(2, 1, 8, 8)).shape == (2, 10)
