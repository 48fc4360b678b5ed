"""Whole runs on tasks that recur or drift, against arithmetic on their tables."""

import csv

import numpy as np
import pytest

import fedcl
from fedcl.report.saved_run import SavedRun
from fedcl.report.scores import ScoreHistory, matrix
from fedcl.training import backpropagation
from tests.training.rig import counted, play

RECURRING = {
    "data": {"kind": "digits", "test_fraction": 0.7},
    "tasks": {"kind": "split", "count": 3, "setting": "domain", "order": [0, 1, 0, 2, 1]},
    "clients": {"count": 1},
    "model": {"kind": "mlp", "hidden": [8]},
    "training": {"lr": 0.2, "batch_size": 16},
    "schedule": {"rounds_per_task": 1},
}


def table(result, name):
    with (result.path / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_task_that_recurs_counts_once_in_every_figure(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path))
    asked = {"evaluation": {"metrics": ["omega_base"]}}
    result = fedcl.run(RECURRING | asked, tmp_path / "run")
    a, rows = np.full((6, 3), np.nan), np.zeros(3)
    for row in table(result, "evaluations"):
        stage, task = int(row["stage"]), int(row["task"])
        assert np.isnan(a[stage, task])
        a[stage, task], rows[task] = float(row["score"]), int(row["examples"])
    joint = {int(row["task"]): float(row["joint"]) for row in table(result, "reference")}
    so_far = [a[k, :known].mean() for k, known in enumerate([1, 2, 2, 3, 3], 1)]
    expected = {
        "final": a[5].mean(),
        "pooled": a[5] @ rows / rows.sum(),
        "average_incremental": np.mean(so_far),
        "forgetting": (a[1:5, 0].max() - a[5, 0] + a[4, 2] - a[5, 2]) / 2,
        "backward_transfer": (a[5, 0] - a[3, 0] + a[5, 2] - a[4, 2]) / 2,
        "forward_transfer": (a[1, 1] - a[0, 1] + a[3, 2] - a[0, 2]) / 2,
        "omega_base": a[2:, 0].mean() / joint[0],
        "omega_all": np.mean(so_far[1:]) / np.mean(list(joint.values())),
        "intransigence": np.mean([joint[t] - a[k, t] for k, t in enumerate([0, 1, 0, 2, 1], 1)]),
    }
    assert {name: result.summary["metrics"][name] for name in expected} == pytest.approx(expected)
    assert sum(int(row["rows"]) for row in table(result, "confusion")) == rows.sum()

    history = ScoreHistory(SavedRun.read(result.path))
    assert history.last[0] == {"0": pytest.approx(a[5].mean())}
    assert "after task 0 again (3rd)" in str(matrix(history).spec)


def test_the_last_tasks_share_of_the_rows_falls_evenly_while_a_task_drifts_in(monkeypatch):
    tasks, plan = [], backpropagation.plan_batches
    monkeypatch.setattr(
        backpropagation,
        "plan_batches",
        lambda rows, *rest: tasks.append(rows.task) or plan(rows, *rest),
    )
    chosen = counted([40, 80], [[0, 1]], schedule={"rounds_per_task": [1, 4]})
    chosen["tasks"] |= {"setting": "domain", "drift": 3}
    play(chosen)
    counts = [np.bincount(own, minlength=2).tolist() for own in tasks]
    assert counts == [[40, 0], [30, 20], [20, 40], [10, 60], [0, 80]]
    chosen["tasks"]["setting"] = "class"
    with pytest.raises(fedcl.InputError, match="setting: domain"):
        play(chosen)
