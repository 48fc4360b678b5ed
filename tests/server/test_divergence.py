"""A run whose loss explodes fails, even if its numbers stay finite."""

import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl.cli import main
from fedcl.testing.federation import Federation


def readings(tmp_path, later_scale):
    draw = np.random.default_rng(0)
    flow = draw.normal(size=400)
    month = np.repeat(["2026-01", "2026-02"], 200)
    level = (flow + draw.normal(size=400)) * np.where(month == "2026-02", later_scale, 1)
    path = tmp_path / "t.csv"
    pd.DataFrame({"month": month, "flow": flow, "level": level}).to_csv(path, index=False)
    return {"kind": "files", "path": str(path), "target": "level", "task": "month"}


def test_a_finite_explosion_fails_with_the_cure_and_offers_no_resume(tmp_path, capsys):
    scenario = {
        "data": readings(tmp_path, 1),
        "model": "linear",
        "training": {"lr": 3, "steps": 5},
        "clients": {"count": 2},
    }
    with pytest.raises(fedcl.RunError, match=r"round 2 the loss is .*Lower training\.lr"):
        fedcl.run(scenario, tmp_path / "run")
    assert np.isfinite(fedcl.load_run(tmp_path / "run").rounds["train_loss"]).all()
    assert main(["status", str(tmp_path / "run")]) == 0
    assert "fedcl resume" not in capsys.readouterr().out


def test_a_classifier_that_explodes_in_its_only_round_fails():
    scenario = {"data": "digits", "training": {"lr": 1e6, "steps": 2}, "model": "linear"}
    scenario |= {"schedule": {"rounds_per_task": 1}, "clients": {"partition": "shards"}}
    with pytest.raises(fedcl.RunError, match="diverged: in round 1"):
        Federation(fedcl.load_scenario(scenario)).play()


def test_a_large_loss_on_large_targets_is_no_divergence(tmp_path):
    scenario = {
        "data": readings(tmp_path, 1000),
        "model": "linear",
        "clients": {"count": 2},
        "schedule": {"rounds_per_task": 2},
    }
    rounds = Federation(fedcl.load_scenario(scenario)).play().tables["rounds"]
    assert rounds[-1]["train_loss"] > 1e5


def test_a_regression_that_learns_nothing_says_so(tmp_path):
    scenario = {
        "data": readings(tmp_path, 1),
        "model": "linear",
        "training": {"lr": 1.9, "batch_size": 4, "steps": 1, "clip_norm": 5},
        "clients": {"count": 1},
        "schedule": {"rounds_per_task": 1},
    }
    shown = fedcl.run(scenario, tmp_path / "run")._repr_html_()
    assert "no better than predicting the mean" in shown
