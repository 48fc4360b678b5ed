"""The network for tables."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.models.tabular import Bins, Tabular


def scenario(folder, **data):
    draw = np.random.default_rng(0)
    table = pd.DataFrame({"hour": np.arange(200), "load": draw.gamma(2, size=200)})
    table.assign(use=50 + np.cumsum(draw.normal(size=200))).to_csv(folder / "t.csv", index=False)
    return {
        "data": {"kind": "files", "path": str(folder / "t.csv"), "target": "use", "time": "hour"}
        | data,
        "clients": {"count": 2},
        "model": {"kind": "tabular", "hidden": [8]},
        "training": {"lr": 0.05, "dtype": "float64"},
        "schedule": {"rounds_per_task": 2},
    }


def test_an_outlier_counts_by_its_logarithm():
    network = Tabular(hidden=()).build((1,), 1)
    torch.nn.init.ones_(network.head.weight)
    outputs = network(torch.tensor([[2.0], [-1003.0]])).flatten()
    assert outputs.tolist() == pytest.approx([1.5 * 2, -1.5 * (3 + math.log(1001))])


def test_a_number_passes_the_bins_one_after_another():
    _, bins = Bins({0: 0.0}, gain=1)(torch.linspace(-4, 4, 101)[:, None])
    assert (bins.diff(dim=0) >= 0).all() and (bins.diff(dim=1) <= 0).all()
    assert (bins[0] == -1).all() and (bins[-1] == 1).all()
    assert ((bins.abs() < 1).sum(1) <= 1).all()


def test_an_untrained_forecast_is_the_last_value(tmp_path):
    forecast = scenario(tmp_path, window=5, horizon=2)
    metrics = fedcl.run(forecast, tmp_path / "out", overrides={"training.lr": 1e-12}).metrics
    assert metrics["final"] == pytest.approx(metrics["baseline"])


def test_clients_in_one_batch_learn_as_they_do_alone(tmp_path):
    for cohort in (1, 2):
        fedcl.run(scenario(tmp_path), tmp_path / str(cohort), method="fedprox", cohort=cohort)
    torch.testing.assert_close(*(load_file(tmp_path / f"{n}/model.safetensors") for n in (1, 2)))
