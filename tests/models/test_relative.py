"""Forecasts relative to each window."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedcl
from benchmarks import load_forecast


def scenario(folder, model, **data):
    """Two meters with one rhythm of six hours. The second is a thousand times as large."""
    hours = np.arange(300)
    wave = 5 + np.sin(hours * np.pi / 3) + hours / 100
    meters = [
        pd.DataFrame({"meter": size, "hour": hours, "use": size * wave}) for size in (1, 1000)
    ]
    pd.concat(meters).to_csv(folder / "use.csv", index=False)
    keys = {"client": "meter", "time": "hour", "target": "use", "window": 6, "horizon": 2}
    return {
        "data": {"kind": "files", "path": str(folder / "use.csv"), **keys, **data},
        "model": {"kind": model, "relative": True},
        "training": {"optimizer": "adam", "lr": 0.02, "dtype": "float64"},
        "schedule": {"rounds_per_task": 6},
    }


@pytest.mark.parametrize("standardize", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_one_model_forecasts_series_of_any_size(standardize, tmp_path):
    result = fedcl.run(scenario(tmp_path, "linear", standardize=standardize), tmp_path / "out")
    hours = np.arange(6)
    past = torch.tensor(np.sin(hours * np.pi / 3) + hours / 100).view(1, 1, 6)
    expected = np.sin(7 * np.pi / 3) + 7 / 100
    for size, level in ((1, 5), (40, -900)):
        forecast = result.model()(size * past + level).item()
        assert (forecast - level) / size == pytest.approx(expected, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "conv1d"])
def test_clients_in_one_batch_learn_as_they_do_alone(model, tmp_path):
    for cohort in (1, 2):
        fedcl.run(scenario(tmp_path, model), tmp_path / str(cohort), method="ewc", cohort=cohort)
    torch.testing.assert_close(*(load_file(tmp_path / f"{n}/model.safetensors") for n in (1, 2)))


def test_it_needs_the_targets_past(tmp_path):
    with pytest.raises(fedcl.InputError, match=r"model\.relative: .*Set data\.target and"):
        fedcl.run({"data": "digits", "model": {"kind": "mlp", "relative": True}}, tmp_path)


@pytest.mark.slow
def test_ten_regions_forecast_a_day_ahead_as_well_as_pooled_ridge():
    folder = Path(os.environ.get("FEDCL_DATA", "."), "pjm-load")
    if not folder.exists():
        pytest.skip("there is no pjm-load in FEDCL_DATA")
    hours = load_forecast.forecasts(folder)
    assert hours.forecast.notna().mean() > 0.95
    assert load_forecast.percent_error(hours, "before") == pytest.approx(7.39, abs=0.05)
    assert load_forecast.percent_error(hours, "forecast") <= 6.7
