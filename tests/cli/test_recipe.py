"""What `fedcl init` writes learns, with no further setting, on tables whose law is known."""

import sys

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedcl
from fedcl.cli import main

MAIN_METHODS = ("fedavg", "fedprox", "fedcurv", "fedweit")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def draw():
    return np.random.default_rng(7)


def init(table, *flags):
    pd.DataFrame(table).to_csv("t.csv", index=False, float_format="%.3f")
    assert main(["init", "t.csv", *flags]) == 0
    return fedcl.load_scenario("scenario.yaml", overrides=["evaluation.every=end"])


def first_run(table, *flags):
    return fedcl.run(init(table, *flags), "run", device="cpu")


def shops(draw, weeks=16):
    """Five shops whose takings vary by 1 around levels of their own."""
    days = pd.date_range("2025-03-03", periods=7 * weeks, freq="D")
    return pd.concat(
        pd.DataFrame(
            {
                "shop": name,
                "date": days,
                "rain": draw.gamma(2, size=len(days)),
                "takings": draw.normal(level, 1, len(days)),
            }
        )
        for name, level in zip("abcde", (10, 25, 40, 70, 100), strict=True)
    )


def test_a_small_table_learns_the_one_category_that_matters(draw):
    table = {f"code{number}": draw.choice(list("pqrst"), 600) for number in range(8)}
    is_flipped = draw.random(600) < 0.05
    table["label"] = (table["code3"] == "q") ^ is_flipped
    metrics = first_run(table).metrics
    assert metrics["baseline"] < 0.85 < 0.9 < metrics["final"]


@pytest.mark.slow
def test_rare_labels_and_heavy_tails_do_not_blow_training_up(draw):
    label = np.repeat(np.arange(12), [1500, 600, 200, 100, 40, 20, 6, 6, 3, 3, 2, 2])
    label = draw.permutation(label)
    signal = 2 * draw.normal(size=(12, 8))[label] + 0.5 * draw.normal(size=(len(label), 8))
    counters = draw.pareto(0.4, size=(len(label), 6))
    table = pd.DataFrame(np.hstack([signal, counters])).add_prefix("x")
    assert first_run(table.assign(label=[f"k{kind}" for kind in label])).metrics["final"] > 0.98


@pytest.mark.slow
def test_a_year_of_seasons_is_learned_although_the_scaling_is_januarys(draw):
    times = pd.date_range("2025-01-01", "2025-12-31", freq="3h")
    heat = 10 - 12 * np.cos(times.day_of_year / 58) + draw.normal(0, 2, len(times))
    use = 50 + 0.3 * (heat - 12) ** 2 + draw.normal(0, 5, len(times))
    result = first_run({"date": times, "heat": heat, "use": use}, "--target", "use")
    assert len(result.summary["tasks"]) == 12
    assert result.metrics["pooled"] < 1.2 * 5


@pytest.mark.slow
def test_a_forecast_of_growing_series_beats_the_last_value(draw):
    times = pd.date_range("2025-01-01", periods=1200, freq="h")
    rhythm = 1 + 0.5 * np.sin(times.hour * np.pi / 12)
    table = pd.concat(
        pd.DataFrame({"timestamp": times, "site": site, "calls": draw.poisson(level * rhythm)})
        for site, level in enumerate([np.linspace(30, 120, 1200), 12, 5])
    )
    metrics = first_run(table, "--target", "calls", "--window", "24", "--horizon", "1").metrics
    assert metrics["final"] < 0.85 * metrics["baseline"]


def test_clients_that_differ_in_level_are_told_apart(draw):
    result = first_run(shops(draw), "--target", "takings")
    assert result.scenario.data.features == ("rain", "shop")
    assert result.metrics["r2"] > 0.99
    unnamed = pd.DataFrame({"rain": [2.0]})
    assert result.model(client="d").predict(unnamed) == pytest.approx([70], abs=3)
    assert result.model().predict(unnamed.assign(shop="b")) == pytest.approx([25], abs=3)
    with pytest.raises(fedcl.InputError, match="shop"):
        result.model().predict(unnamed)


def test_clients_of_one_level_are_no_input(draw):
    table = shops(draw).assign(takings=lambda rows: rows.rain + draw.normal(size=len(rows)))
    assert init(table, "--target", "takings").data.features == ("rain",)


@pytest.mark.parametrize(("power", "has_hidden_layers"), [(1, False), (2, True)])
def test_hidden_layers_are_for_what_a_line_cannot_fit(power, has_hidden_layers, draw):
    x = draw.normal(size=(400, 3))
    table = pd.DataFrame(x).add_prefix("x").assign(y=x[:, 0] ** power + draw.normal(size=400) / 2)
    assert bool(init(table, "--target", "y").model.hidden) == has_hidden_layers


def test_many_clients_are_sampled(draw):
    table = {"site": np.arange(800) % 40, "x": draw.normal(size=800), "label": np.arange(800) % 3}
    assert init(table).clients.sampling.per_round == 32


@pytest.mark.slow
def test_without_the_extra_images_are_learned_from_pixels(draw, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for kind in range(4):
        (tmp_path / "cloth" / f"weave{kind}").mkdir(parents=True)
        for number in range(40):
            stripes = 15 * np.sin(np.arange(128) * (kind + 1) / 8 + draw.uniform(0, 6))
            pixels = draw.normal(120, 30) + stripes + draw.normal(0, 10, (128, 128))
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(tmp_path / "cloth" / f"weave{kind}" / f"{number}.png")
    assert main(["init", "cloth"]) == 0
    assert "fedcl[encoders]" in capsys.readouterr().out
    assert fedcl.run("scenario.yaml", "run", device="cpu").metrics["final"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("method", MAIN_METHODS)
def test_the_main_strategies_learn_with_the_recipe(method, draw):
    x = draw.normal(size=(1200, 2))
    table = {"month": np.repeat(["2025-01", "2025-02"], 600), "u": x[:, 0], "v": x[:, 1]}
    scenario = init(table | {"label": x[:, 0] * x[:, 1] > 0})
    assert fedcl.run(scenario, "run", method=method, device="cpu").metrics["final"] > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("forecast", [[], ["--window", "4", "--horizon", "1"]])
def test_the_written_model_can_be_exported(forecast, draw):
    table = shops(draw, weeks=8).assign(takings=lambda rows: rows.takings + rows.rain**2)
    scenario = init(table, "--target", "takings", *forecast)
    keys = {"model.hidden": [8], "model.detail": 1, "schedule.rounds_per_task": 1}
    model = fedcl.run(scenario, "run", overrides=keys, device="cpu").model()
    assert main(["export", "run", "--out", "model.pt2"]) == 0
    x = torch.rand(3, len(model.columns), *([4] if forecast else []))
    torch.testing.assert_close(torch.export.load("model.pt2").module()(x), model(x))
