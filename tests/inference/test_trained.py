"""The model that a user gets back is the one that was scored."""

import numpy as np
import pytest
import torch

import fedcl
from fedcl.inference.predictions import predict
from fedcl.inference.trained import TrainedRun
from fedcl.runtimes.executor import prepare
from fedcl.testing import Contract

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
    """The last scores of that model: the client, the task, unscaled rows, labels and the score."""
    _, streams = prepare(result.scenario, torch.device("cpu"))
    table, divisor = result.evaluations, streams.catalog.record["scaling"]["divisor"]
    last = table[(table["round"] == table["round"].max()) & (table["model"] == model)]
    assert len(last) == 2 * 5
    for row in last.itertuples():
        index = streams.rows(int(row.client), row.position - 1, "test")
        x, y = streams.fetch(index, np.full(len(index), row.position - 1))
        yield row.client, row.task, x * divisor, y, row.score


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
        np.savez(tmp_path / "rows.npz", x=x.numpy())
        found = predict(saved, tmp_path / "rows.npz", client, task)
        said = np.array(found.names)[found.values.argmax(1)]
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
