"""The model that a user gets back is the one that was scored."""

import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.executor import prepare
from fedcl.inference.predictions import predict
from fedcl.inference.trained import TrainedRun
from fedcl.runner.simulation import relaunch
from fedcl.testing import Contract
from tests.server.interruptions import Crash, Watch, crash

GATE = {"kind": "expert-gate", "code": 4, "steps": 5}


def run(folder, learner, setting="class", **evaluation):
    scenario = {
        "data": {"kind": "digits", "test_fraction": 0.6},
        "tasks": {"kind": "split", "count": 5, "setting": setting},
        "clients": {"count": 2},
        "model": {"kind": "mlp", "hidden": [16]},
        "learner": learner,
        "training": {"lr": 0.2, "batch_size": 8, "dtype": "float64"},
        "schedule": {"rounds_per_task": 1},
        "evaluation": {"every": "end", **evaluation},
    }
    return fedcl.run(scenario, folder / "run", device="cpu")


def scored_rows(result, model):
    """The last scores of that model: the client, the task, the pixels, labels and the score."""
    _, streams = prepare(result.scenario, torch.device("cpu"))
    table = result.evaluations
    last = table[(table["round"] == table["round"].max()) & (table["model"] == model)]
    assert len(last) == 2 * 5
    for row in last.itertuples():
        index = streams.rows(int(row.client), row.position - 1, "test")
        x, y = streams.fetch(index, np.full(len(index), row.position - 1))
        yield row.client, row.task, x, y, row.score


def accuracy(outputs, y):
    return (outputs.argmax(1) == y).double().mean().item()


@pytest.mark.parametrize(
    ("learner", "setting", "by_task"),
    [
        (["ewc", {"kind": "icarl", "size": 40}], "class", False),
        (["stable-sgd", GATE], "class", False),
        (["xdg", "si"], "task", True),
    ],
    ids=["ewc+icarl", "stable-sgd+expert-gate", "xdg+si"],
)
def test_combined_learners_answer_as_they_were_scored(tmp_path, learner, setting, by_task):
    result = run(tmp_path, learner, setting)
    saved = TrainedRun(result.path)
    for client, task, x, y, score in scored_rows(result, "local"):
        task = task if by_task else None
        assert accuracy(result.model(client, task)(x), y) == pytest.approx(score)
        np.savez(tmp_path / "rows.npz", x=16 * x.numpy())
        found = predict(saved, tmp_path / "rows.npz", client, task)
        said = np.array(found.names)[np.vstack(list(found.blocks)).argmax(1)]
        assert (said == y.numpy().astype(str)).mean() == pytest.approx(score)


def test_a_run_that_scored_the_latest_model_returns_no_model_of_a_task(tmp_path):
    result = run(tmp_path, "xdg", "task", model="latest", also=["local"])
    for client, task, x, y, score in scored_rows(result, "latest"):
        assert accuracy(result.model(client, task)(x), y) == pytest.approx(score)
    for client, task, x, y, score in scored_rows(result, "local"):
        assert accuracy(result.model(client, task, scored="local")(x), y) == pytest.approx(score)
    with pytest.raises(fedcl.InputError, match="scored no model 'global'"):
        result.model(0, task, scored="global")


@pytest.mark.parametrize(
    ("learner", "setting"),
    [
        (["ewc", {"kind": "icarl", "size": 16}], "class"),
        ([GATE, "stable-sgd"], "class"),
        (["si", "xdg"], "task"),
        (["stable-sgd", {"kind": "lora", "rank": 2}], "task"),
        (["ewc", {"kind": "replay", "size": 16}], "class"),
    ],
    ids=["ewc+icarl", "expert-gate+stable-sgd", "si+xdg", "stable-sgd+lora", "ewc+replay"],
)
def test_the_contract_holds_for_combined_learners(learner, setting):
    overrides = {"tasks.setting": setting, "evaluation.also": ["local", "latest"]}
    Contract(learner=learner, overrides=overrides).check("reloads")


def test_a_task_with_fewer_classes_is_answered_as_it_was_scored_in_the_domain_setting(tmp_path):
    tasks = {"kind": "split", "count": 3, "setting": "domain"}
    scenario = {"data": "digits", "tasks": tasks, "clients": {"count": 1}, "model": "linear"}
    result = fedcl.run(scenario, tmp_path, overrides={"schedule.rounds_per_task": 1})
    for task in range(3):
        assert result.model(0, task)(torch.zeros(1, 1, 8, 8)).isfinite().tolist() == [[True] * 4]


def test_the_model_from_before_an_extension_answers_until_that_has_finished(tmp_path, caplog):
    scenario = {
        "data": {"kind": "files", "path": str(tmp_path / "*.csv"), "label": "y", "task": "month"},
        "tasks": {"kind": "column", "setting": "class"},
        "clients": {"count": 1},
        "schedule": {"rounds_per_task": 2},
    }

    def add_month(month, labels):
        rows = (f"{n * 7 % 11 + ord(labels[n % 2])},{labels[n % 2]},{month}\n" for n in range(40))
        (tmp_path / f"{month}.csv").write_text("x,y,month\n" + "".join(rows))

    add_month(1, "ab")
    out, x = tmp_path / "run", torch.tensor([[100.0]])
    before = fedcl.run(scenario, out).model()(x)
    add_month(2, "cd")
    with pytest.raises(Crash):
        relaunch(out, Watch({3: crash}), scenario)
    assert fedcl.load_run(out).model()(x).equal(before)
    assert "the model of round 2 answers" in caplog.text
    assert main(["predict", str(out), str(tmp_path / "2.csv")]) == 0
    assert fedcl.resume(out).model().labels == ("a", "b", "c", "d")


def test_many_rows_with_many_labels_are_predicted_in_bounded_memory(tmp_path, monkeypatch):
    labels, rows = 200, 10_000
    x = np.random.default_rng(0).normal(size=(rows, 2)).astype("f4")
    site = np.arange(rows) // 7 % 2
    np.savez(tmp_path / "few.npz", x=x[:2000], y=np.arange(2000) % labels, site=site[:2000])
    np.savez(tmp_path / "many.npz", x=x, site=site)
    scenario = {
        "data": {"kind": "files", "path": str(tmp_path / "few.npz"), "client": "site"},
        "strategy": "local",
        "model": "linear",
        "schedule": {"rounds_per_task": 1},
    }
    result = fedcl.run(scenario, tmp_path / "run")
    monkeypatch.setattr("fedcl.inference.predictions._VALUES_IN_A_BLOCK", 300 * labels)
    monkeypatch.setattr("fedcl.cli.predict._CELLS_AT_ONCE", 900)
    command = ["predict", result.path, tmp_path / "many.npz", "--out", tmp_path / "said.csv"]
    tracemalloc.start()
    try:
        assert main(list(map(str, command))) == 0
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 8 * labels * rows / 2
    said = pd.read_csv(tmp_path / "said.csv", dtype=str).prediction.to_numpy()
    for client in (0, 1):
        model = result.model(client)
        best = model(torch.from_numpy(x[site == client])).argmax(1)
        assert said[site == client].tolist() == [model.labels[at] for at in best]


def test_a_task_that_comes_back_is_answered_by_its_newest_column(tmp_path):
    def scenario(order):
        keys = {"tasks.order": order, "schedule.rounds_per_task": 1}
        return Contract(learner="pnn").scenario(after=keys)

    x = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    first = fedcl.run(scenario([0, 1]), tmp_path).model(0, 0)(x)
    result = fedcl.resume(tmp_path, extend=scenario([0, 1, 0]))
    assert set(result.messages.outcome) == {"merged"}
    assert [file.stem for file in tmp_path.glob("clients/0/*")] == ["1"]
    assert not result.model(0, 0)(x).equal(first)


def test_a_regression_ends_well_with_a_client_that_never_trained(tmp_path):
    rows = (f"{n % 7},{n % 7 * 3 + n % 5},{'abc'[n % 3]}\n" for n in range(90))
    (tmp_path / "rows.csv").write_text("x,y,site\n" + "".join(rows))
    data = {"kind": "files", "path": str(tmp_path / "rows.csv"), "target": "y", "client": "site"}
    keys = {"clients.sampling.per_round": 1, "schedule.rounds_per_task": 1}
    result = fedcl.run({"data": data, "strategy": "local"}, tmp_path / "run", overrides=keys)
    assert len(list(result.path.glob("clients/*"))) == 1
    assert json.loads((result.path / "predictions.json").read_text())["clients"] == 3


def test_an_array_of_digits_may_hold_their_own_pixels_or_floats_up_to_one(tmp_path):
    from sklearn.datasets import load_digits

    scenario = {"data": "digits", "tasks": "single", "clients": {"count": 1}, "model": "linear"}
    model = fedcl.run(scenario | {"schedule": {"rounds_per_task": 2}}, tmp_path / "run").model()
    pixels = load_digits().images[:40]
    np.savez(tmp_path / "raw.npz", x=pixels)
    np.savez(tmp_path / "unit.npz", x=pixels / 16)
    expected = model(torch.tensor(pixels[:, None] / 16).float()).softmax(1)
    for name in ("raw.npz", "unit.npz"):
        torch.testing.assert_close(model.probabilities(tmp_path / name), expected)
