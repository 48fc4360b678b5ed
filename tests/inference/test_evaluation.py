"""`fedcl evaluate`, and the checks and the version that it shares with `fedcl predict`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from safetensors import safe_open
from sklearn.metrics import accuracy_score, balanced_accuracy_score, mean_absolute_error

import fedcl
from fedcl.cli import main
from tests.inference.conftest import BY_MONTH, train, visits


@pytest.fixture
def command(tmp_path, capsys):
    def run(name, result, table, *options, status=0):
        table.to_csv(tmp_path / "new.csv", index=False)
        capsys.readouterr()
        found = main([name, str(result.path), str(tmp_path / "new.csv"), *options])
        printed = capsys.readouterr()
        assert found == status, printed.err
        if status:
            return printed.err
        if name == "predict":
            return pd.read_csv(io.StringIO(printed.out))
        return json.loads(printed.out) if "--json" in options else printed.out

    return run


def test_a_prediction_names_the_version_in_the_models_file(triage, command):
    with safe_open(triage.path / "model.safetensors", "pt") as file:
        version = file.metadata()["version"]
    assert version.startswith("v6-")
    assert triage.model().version == version
    assert set(command("predict", triage, visits(1))["model_version"]) == {version}


def test_the_scores_are_those_of_the_predictions(triage, command):
    table = visits(1)
    table.loc[:9, "state"] = "other"
    said = triage.model().predict(table)
    found = command("evaluate", triage, table, "--json")
    assert (found["rows"], found["version"]) == (240, triage.model().version)
    assert found["metrics"]["pooled"] == pytest.approx(accuracy_score(table["state"], said))
    balanced = balanced_accuracy_score(table["state"], said)
    assert found["metrics"]["balanced_accuracy"] == pytest.approx(balanced)
    assert f"{found['metrics']['pooled']:.4g}" in command("evaluate", triage, table)


def test_a_file_without_known_labels_is_refused(triage, command):
    assert "state" in command("evaluate", triage, visits(1).drop(columns="state"), status=2)
    table = visits(1).replace({"y": "1", "n": "0"})
    assert "nor any other" in command("evaluate", triage, table, status=2)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["task", "domain", "class"])
def test_each_row_is_scored_by_its_own_model(tmp_path, command, setting):
    tasks = {"kind": "column", "setting": setting}
    result = train(tmp_path, visits(), BY_MONTH, method="fedweit", tasks=tasks)
    table = visits(1)
    said = command("predict", result, table)
    found = command("evaluate", result, table, "--json")
    assert found["metrics"]["pooled"] == accuracy_score(table["state"], said["prediction"])
    assert said.groupby(table["site"])["model_version"].nunique().tolist() == [1, 1]
    assert sorted(found["versions"]) == sorted(set(said["model_version"]))


@pytest.mark.slow
def test_a_forecast_is_scored_against_the_later_row(tmp_path, command):
    days = pd.date_range("2026-01-01", periods=80).astype(str)
    table = pd.DataFrame({"day": days, "level": 50 + 9 * np.sin(np.arange(80))})
    data = {"target": "level", "time": "day", "window": 3, "horizon": 2}
    result = train(tmp_path, table, data, model="linear", clients={"count": 1})
    said = np.array(result.model().predict(table)[2:-2])
    truth = table["level"][4:]
    found = command("evaluate", result, table, "--json")
    assert found["rows"] == 76
    assert found["metrics"]["pooled"] == pytest.approx(np.sqrt(np.mean((said - truth) ** 2)))
    assert found["metrics"]["mae"] == pytest.approx(mean_absolute_error(truth, said))
    table.loc[40, "day"] = None
    assert "data.missing: drop" in command("predict", result, table, status=2)
    cured = command("predict", result, table, "--set=data.missing=drop")
    assert np.flatnonzero(cured["prediction"].isna()).tolist() == [0, 1, 40, 41, 42]


@pytest.mark.parametrize(("name", "rows"), [("predict", 1), ("predict", 99), ("evaluate", 99)])
def test_a_column_in_another_unit_is_refused_until_it_is_accepted(triage, command, name, rows):
    table = visits(1, rows)
    table["pulse"] *= 1000
    refusal = command(name, triage, table, status=2)
    assert "'pulse'" in refusal
    assert "data.scale: accept" in refusal
    command(name, triage, table, "--set=data.scale=accept")


@pytest.mark.parametrize("column", ["pulse", "cost"])
@pytest.mark.slow
def test_a_lone_mark_is_refused_until_it_is_explained(triage, command, column):
    marked = visits(1, 1).assign(**{column: -999})
    assert "data.missing_values to [-999]" in command("predict", triage, marked, status=2)
    cured = command("predict", triage, marked, "--set=data.missing_values=[-999]")
    assert cured.equals(command("predict", triage, marked.assign(**{column: np.nan})))
    command("predict", triage, marked, "--set=data.missing_values=[]")
    with pytest.raises(fedcl.InputError, match="-999"):
        triage.model().predict(marked)
    model = triage.model(overrides={"data.missing_values": [-999]})
    assert model.predict(marked) == cured["prediction"].tolist()


@pytest.mark.parametrize(
    ("spoil", "cure"),
    [
        (lambda table: table.rename(columns={"pulse": "beats"}), "data.rename={beats: pulse}"),
        (lambda table: table.assign(ward=["EAST", *table["ward"][1:]]), "data.match_case=false"),
    ],
)
@pytest.mark.slow
def test_a_cure_gives_the_clean_files_score(triage, command, spoil, cure):
    table = visits(1).sort_values("ward")
    assert cure.partition("=")[0] in command("evaluate", triage, spoil(table), status=2)
    cured = command("evaluate", triage, spoil(table), "--json", "--set", cure)
    assert cured == command("evaluate", triage, table, "--json")


def test_a_real_value_of_nines_is_no_mark(triage, command):
    assert len(command("predict", triage, visits(1, 1).assign(pulse=99, cost=999))) == 1
