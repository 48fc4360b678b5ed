"""Sizes, operations, curves and features of a linear model on 8 x 8 digits, worked out by hand."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch

import fedcl
from fedcl.evaluation import footprint
from fedcl.executor import prepare
from fedcl.runner.simulation import launch
from tests.server.federation import column, holdings, scenario
from tests.server.interruptions import Crash, Watch, assert_same, crash, stateful, table

TASKS = {"tasks": {"kind": "permuted", "count": 3}, "clients": {"count": 2}}
PARAMETERS = 64 * 10 + 10
ROW = 64 * 4 + 8
PRODUCT = 2 * 64 * 10
"""One row through the layer. Its weight's gradient costs as much, and the input needs none."""
METERED = ["learning_curve_area", "compute_efficiency", "trace_overlap"]


def own(result, name):
    return column(result.table("resources"), name, client="0")


def sizes():
    return [task["train"] for task in holdings(**TASKS)[0]]


def test_plain_fedavg_holds_one_model_and_counts_nothing(run):
    result = run(**TASKS, evaluation={"every": "end"})
    assert own(result, "round") == [3, 6, 9]
    assert result.summary["resources"] == {
        "after_each_task": {
            "parameters": [PARAMETERS] * 3,
            "model_bytes": [4 * PARAMETERS] * 3,
            "state_bytes": [0] * 3,
            "stored_bytes": [0] * 3,
        },
        "operations": None,
    }
    known = {name for name, value in result.metrics.items() if value is not None}
    scores = {"final", "pooled", "baseline", "balanced_accuracy", "macro_f1", "auroc", "auprc"}
    assert known == scores | {"model_size_efficiency", "sample_storage_efficiency"}


def test_a_model_for_each_task_is_model_and_not_state(run):
    result = run(**TASKS, strategy="local", learner="single-task")
    assert own(result, "parameters") == [PARAMETERS, 2 * PARAMETERS, 3 * PARAMETERS]
    assert own(result, "state_bytes") == [0, 0, 0]
    assert result.metrics["model_size_efficiency"] == pytest.approx((1 + 1 / 2 + 1 / 3) / 3)


def test_sparse_task_parameters_count_as_stored(run):
    def growth(threshold):
        result = run(
            **TASKS | {"tasks": TASKS["tasks"] | {"setting": "task"}},
            model={"hidden": [4]},
            strategy="local",
            learner={"kind": "apd", "threshold": threshold, "l1": 0},
        )
        return np.diff(own(result, "parameters")), np.diff(own(result, "model_bytes"))

    (values, size), (no_values, no_size) = growth(1e-12), growth(1e6)
    kept = values - no_values
    assert ((kept > 0) & (kept <= 64 * 4)).all()
    assert (size - no_size == kept * (4 + 8)).all()


def test_an_anchor_and_a_fisher_are_state(run):
    result = run(**TASKS, learner="online-ewc")
    assert own(result, "state_bytes") == [2 * 4 * PARAMETERS] * 3
    assert result.metrics["model_size_efficiency"] == 1


def test_rows_that_are_revisited_or_copied_are_stored(run):
    first, second, third = sizes()
    result = run(**TASKS, learner="cumulative")
    assert own(result, "stored_bytes") == [0, first * ROW, (first + second) * ROW]
    share = (2 * first + second) / 3 / (first + second + third)
    efficiency = column(result.table("metrics"), "sample_storage_efficiency", client="0")
    assert efficiency == [pytest.approx(1 - share)]

    result = run(**TASKS, learner={"kind": "replay", "size": 20})
    assert own(result, "stored_bytes") == [20 * (ROW + 8)] * 3  # with each row's task
    assert own(result, "state_bytes") == [0] * 3


def test_operations_include_a_method_s_hooks_and_ignore_the_cohort(run):
    asked = {"evaluation": {"metrics": ["compute_efficiency"]}}
    rows, training = sizes(), 3 * 20 * 2 * PRODUCT
    result = run(**TASKS, **asked)
    assert own(result, "operations") == [training] * 3
    assert own(result, "pass_operations") == [n * 2 * PRODUCT for n in rows]
    assert result.summary["resources"]["operations"] == 2 * 3 * training
    for cohort in (1, None):
        result = run(cohort, **TASKS, **asked, learner={"kind": "ewc", "examples": 5})
        assert own(result, "operations") == [training + 5 * 2 * PRODUCT] * 3


def test_a_curve_has_the_scores_of_runs_that_stop_after_each_batch(run):
    alone = {"clients": {"count": 1}, "training": {"steps": 1, "lr": 0.5, "batch_size": "full"}}
    by_round = run(**alone, schedule={"rounds_per_task": 3}, evaluation={"every": "round"})
    expected = column(by_round.evaluations, "score")
    assert len(set(expected)) == 4
    # Two steps a round, so the curve goes on in the second round and ends in the middle of it.
    alone["training"]["steps"] = 2
    result = run(**alone, evaluation={"metrics": "learning_curve_area", "curve_batches": 3})
    assert list(map(float, own(result, "curve")[0].split())) == expected
    assert result.metrics["learning_curve_area"] == pytest.approx(sum(expected) / 4)


def test_the_features_of_a_linear_model_are_its_inputs(run):
    sections = {"tasks": {"kind": "permuted", "count": 2}, "clients": {"count": 1}}
    result = run(**sections, evaluation={"metrics": ["trace_overlap"]})
    _, streams = prepare(fedcl.load_scenario(scenario(**sections)), torch.device("cpu"))
    means = []
    for task in range(2):
        rows = streams.rows(0, task, "test")
        x, y = streams.fetch(rows, np.full(len(rows), task))
        means.append(torch.stack([x[y == label].flatten(1).mean(0) for label in y.unique()]))
    a, b = means
    expected = (a @ b.T).norm() ** 2 / ((a @ a.T).norm() * (b @ b.T).norm())
    assert result.metrics["trace_overlap"] == pytest.approx(float(expected), rel=1e-5)


def test_a_density_model_has_all_but_features(run):
    result = run(
        **TASKS,
        data={"binarize": True},
        model={"kind": "made", "hidden": 8},
        evaluation={"metrics": METERED},
    )
    assert list(result.summary["unmeasured"]) == ["trace_overlap"]
    assert "classifier" in result.summary["unmeasured"]["trace_overlap"]
    assert result.metrics["learning_curve_area"] > result.metrics["omega_new"] > 1


@pytest.mark.parametrize("schedule", ["sync", pytest.param("async", marks=pytest.mark.slow)])
def test_measuring_changes_no_bit_and_survives_a_resume(tmp_path, schedule):
    brief = {"strategy": "fedavg", "schedule__rounds_per_task": 2}
    measured = stateful(schedule, evaluation__metrics=METERED, evaluation__curve_batches=3, **brief)
    fedcl.run(stateful(schedule, **brief), tmp_path / "plain", device="cpu")
    whole = fedcl.run(measured, tmp_path / "whole", device="cpu")
    assert_same(tmp_path / "whole", tmp_path / "plain")
    assert not whole.summary["unmeasured"]
    with pytest.raises(Crash):
        launch(measured, tmp_path / "cut", device="cpu", watch=Watch({3: crash}))
    fedcl.resume(tmp_path / "cut", device="cpu")
    for name in ("resources", "metrics"):
        assert table(tmp_path / "cut", name) == table(tmp_path / "whole", name)


def decomposed(run, tasks, **training):
    return run(
        tasks={"kind": "permuted", "count": tasks, "setting": "task"},
        clients={"count": 1},
        schedule={"rounds_per_task": 1},
        training={"steps": 1, **training},
        evaluation={"every": "end"},
        model={"hidden": [4]},
        strategy="local",
        learner={"kind": "apd", "threshold": 1e6},
    )


@pytest.mark.parametrize(("weight_decay", "rows"), [(0, 10), (0.1, 3 * 10)])
def test_a_task_keeps_its_own_rows_of_the_head_and_others_only_if_they_moved(
    run, weight_decay, rows
):
    result = decomposed(run, 3, weight_decay=weight_decay)
    gate_and_bias = 4 + 4
    assert np.diff(own(result, "parameters")).tolist() == [gate_and_bias + rows * (4 + 1)] * 2


def test_the_model_of_a_finished_task_is_watched_once_however_many_follow(run, monkeypatch):
    watch = Mock(wraps=footprint._Reads)
    monkeypatch.setattr(footprint, "_Reads", watch)
    decomposed(run, 6)
    assert watch.call_count == 6
