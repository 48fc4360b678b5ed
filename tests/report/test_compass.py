import math

import pytest

from fedcl.report import cleva, write_report
from fedcl.report.charts import FAINT
from fedcl.report.saved_run import SavedRun
from tests.report.folders import Report, two_clients, write_run


def raised(folder):
    return {axis: f.level for axis, f in cleva.assumed(SavedRun.read(folder)).items() if f.level}


@pytest.mark.parametrize(
    ("changes", "levels"),
    [
        ({}, {"task agnostic": 1}),
        ({"settings": ["tasks.setting=task"]}, {}),
        ({"methods": [{"kind": "m", "needs_task_labels": True}]}, {}),
        (
            {"methods": [{"kind": "m", "rehearses": True, "generative": True}]},
            {"task agnostic": 1, "episodic memory": 1, "generative": 1},
        ),
        (
            {"settings": ["training.epochs=1", "schedule.rounds_per_task=1"]},
            {"task agnostic": 1, "online": 1},
        ),
    ],
)
def test_the_star_follows_the_scenario_and_the_methods(tmp_path, changes, levels):
    assert raised(two_clients(tmp_path, **changes)) == levels | {"federated": 2}


def test_a_run_that_sends_nothing_is_not_federated(tmp_path):
    assert raised(write_run(tmp_path, [(1, "a", 1, 1, "x", 0.5)])) == {}


def test_the_star_of_a_real_run(made_run):
    assert raised(made_run.path) == {"multiple models": 1, "federated": 2, "generative": 2}


def test_the_ring_is_filled_only_for_what_was_measured(tmp_path):
    one = cleva.measured(SavedRun.read(write_run(tmp_path / "1", [(1, "a", 1, 1, "x", 0.5)])))
    two = cleva.measured(SavedRun.read(two_clients(tmp_path / "2", resources={"operations": 9})))
    gained = {name for name in two if two[name] and not one[name]}
    assert gained == {"forgetting", "forward transfer", "backward transfer", "MAC operations"}


def test_the_drawing_follows_the_findings(tmp_path):
    report = Report(write_report(two_clients(tmp_path)))
    radii = [round(math.hypot(x, y)) for x, y in report.rows("compass", "x", "y", layer=3)]
    assert radii == [7, 92, 7, 7, 7, 7, 7, 48, 7, 7, 7]
    filled = [paint != FAINT for (paint,) in report.rows("compass", "paint", layer=2)]
    assert filled == list(cleva.measured(SavedRun.read(tmp_path)).values())
