"""The examples of an own model, learner and strategy run, and keep the contract."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import fedcl
from fedcl.testing import check_method, check_objective

EXAMPLES = Path(__file__).parents[2] / "examples"


def metrics(example, out, **options):
    return fedcl.run(EXAMPLES / example / "scenario.yaml", out, device="cpu", **options).metrics


@pytest.mark.parametrize("example", ["own-model", "own-learner", "own-strategy"])
def test_it_is_under_40_lines(example):
    (file,) = (EXAMPLES / example).glob("*.py")
    assert len(file.read_text().splitlines()) < 40


@pytest.mark.slow
def test_the_model_learns_and_is_batched(tmp_path):
    assert metrics("own-model", tmp_path)["final"] > 0.85
    model = {"kind": "network:Residual", "width": 8}
    check_method(
        strategy="scaffold",
        overrides={"model": model},
        base=EXAMPLES / "own-model",
        learning={"training": {"optimizer": "sgd", "lr": 0.1}},
    )


@pytest.mark.slow
def test_the_learner_forgets_less_than_fedavg(tmp_path):
    own = metrics("own-learner", tmp_path / "own")
    assert (
        own["forgetting"]
        < metrics("own-learner", tmp_path / "plain", method="fedavg")["forgetting"]
    )
    check_method(learner="keepsakes:Keepsakes", base=EXAMPLES / "own-learner")


@pytest.mark.slow
def test_the_strategy_learns_faster_than_fedavg(tmp_path):
    own = metrics("own-strategy", tmp_path / "own")
    assert own["final"] > metrics("own-strategy", tmp_path / "plain", method="fedavg")["final"]
    check_method(
        strategy="momentum:ServerMomentum", off={"strategy.beta": 0}, base=EXAMPLES / "own-strategy"
    )


def test_the_objective_learns_its_quantile(tmp_path):
    folder = EXAMPLES / "own-objective"
    assert len((folder / "quantile.py").read_text().splitlines()) < 30
    check_objective("quantile:Quantile", base=folder)
    km = np.array([5.0, 15.0])
    model = fedcl.run(folder / "scenario.yaml", tmp_path, device="cpu").model()
    expected = 10 + 2 * km + norm.ppf(0.9) * km / 2
    assert model.predict(pd.DataFrame({"km": km})) == pytest.approx(expected, rel=0.03)
