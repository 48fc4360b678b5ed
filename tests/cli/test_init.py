"""`fedcl init` decides what is clear, and asks about the rest."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl.cli import main
from fedcl.runner.simulation import describe

RNG = np.random.default_rng(0)
A, BITS = RNG.normal(size=120).round(2), RNG.integers(2, size=(3, 120))
DAYS = pd.to_datetime([f"{2023 + n // 60}-{1 + n % 60 // 30}-15" for n in range(120)])


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def init(columns, *flags):
    pd.DataFrame(columns).to_csv("t.csv", index=False)
    assert main(["init", "t.csv", *flags]) == 0
    scenario = fedcl.load_scenario("scenario.yaml")
    return scenario, describe(scenario)


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"pump_failure": BITS[0], "night_shift": BITS[1]}, {"label": "pump_failure"}),
        ({"target": (200 + 50 * A[::-1]).round()}, {"target": ("target",), "label": None}),
        ({"label": np.arange(120) % 40}, {"label": "label", "target": None}),
        ({"species": np.array(["oak", "elm"])[BITS[0]]}, {"label": "species"}),
        ({"month": DAYS.month, "date": DAYS, "y": BITS[0]}, {"task": "date"}),
        (
            {"year": DAYS.year, "month": DAYS.month, "y": BITS[0]},
            {"time": ("year", "month"), "period": "month"},
        ),
        ({"patient": np.arange(120) // 4, "y": BITS[0]}, {"group": "patient", "features": ("a",)}),
        ({"kind": np.array(["x", "z"])[BITS[1]], "y": BITS[0]}, {"categorical": ("kind",)}),
    ],
)
def test_what_is_clear_is_decided_and_runs(columns, expected):
    scenario, described = init({"a": A} | columns)
    assert {key: getattr(scenario.data, key) for key in expected} == expected
    assert len(described["clients"][0]["tasks"]) == (4 if "month" in columns else 1)


@pytest.mark.parametrize(("every", "is_rare"), [(3, False), (20, True)])
def test_a_rare_label_is_named_with_its_cure(every, is_rare, capsys):
    scenario, _ = init({"a": A, "label": np.arange(120) % every == 0})
    assert ("'true' is rare" in capsys.readouterr().out) == is_rare
    assert scenario.training.class_weights == "none"


def test_another_optimiser_can_be_set_over_the_written_one():
    scenario, _ = init({"a": A, "label": BITS[0]})
    assert scenario.training.momentum
    adam = fedcl.load_scenario("scenario.yaml", overrides=["training.optimizer=adam"])
    assert (adam.training.optimizer, adam.training.momentum) == ("adam", 0)
    with pytest.raises(fedcl.InputError, match="only SGD"):
        fedcl.load_scenario(adam, overrides=["training.momentum=0.5"])


def test_what_is_not_clear_is_asked_on_a_terminal_and_else_refused(capsys, monkeypatch):
    pd.DataFrame({"a": A, "left": BITS[0], "right": BITS[1]}).to_csv("t.csv", index=False)
    assert main(["init", "t.csv"]) == 2
    assert "The candidates are 'a', 'left', 'right'" in capsys.readouterr().err
    assert not Path("scenario.yaml").exists()
    answers = iter(["lfet", "left"])
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    monkeypatch.setattr("typer.prompt", lambda text: next(answers))
    assert main(["init", "t.csv"]) == 0
    assert fedcl.load_scenario("scenario.yaml").data.label == "left"


def test_files_that_a_shell_has_expanded_become_a_glob_and_clients():
    for name in ("north", "south"):
        pd.DataFrame({"a": A, "y": BITS[0]}).to_csv(f"{name}.csv", index=False)
    assert main(["init", "north.csv", "south.csv"]) == 0
    assert 'path: "*.csv"' in Path("scenario.yaml").read_text()
    clients = describe(fedcl.load_scenario("scenario.yaml"))["clients"]
    assert [client["id"] for client in clients] == ["north", "south"]


def real(name):
    path = Path(os.environ.get("FEDCL_DATA", "."), name).absolute()
    if not path.exists():
        pytest.skip(f"there is no {name} in FEDCL_DATA")
    return str(path)


@pytest.mark.slow
def test_twelve_stations_forecast_as_well_as_pooled_least_squares():
    forecast = ["--target", "PM2.5", "--window", "6", "--horizon", "6"]
    assert main(["init", real("beijing-air"), *forecast, "--set", "data.test_fraction=0.25"]) == 0
    metrics = fedcl.run("scenario.yaml", "run", device="cpu").metrics
    assert max(metrics["final"], metrics["pooled"]) <= 49.3 < metrics["baseline"]


@pytest.mark.slow
def test_phones_are_clients_and_recordings_are_held_out():
    assert main(["init", real("phone-activity"), "--window", "50"]) == 0
    result = fedcl.run(
        "scenario.yaml",
        "run",
        overrides=["schedule.rounds_per_task=10"],
        device="cpu",
    )
    assert (result.scenario.data.group, result.summary["scored"]["clients"]) == ("execution", 23)
    assert result.metrics["final"] > result.metrics["baseline"]
