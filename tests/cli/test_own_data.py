"""From a file to predictions: `init`, `run`, `predict` and `Result.model`."""

import io
import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import fedcl
from fedcl.cli import main
from fedcl.executor import prepare
from fedcl.runner.simulation import describe

SENSORS = Path(__file__).parents[2] / "examples" / "sensors"
SHORT = "--set schedule.rounds_per_task=4 --set training.lr=0.5 --set model.hidden=[16]"


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def cli(line, status=0):
        ended, out, err = main(shlex.split(line)), *capsys.readouterr()
        assert ended == status, err
        return err if status else out

    return cli


@pytest.fixture
def opposed(cli):
    """The sign of `x` gives the label, but site B has it reversed, and so has each second month."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"site": ["A", "B/1"] * 200, "month": np.repeat([1, 2], 200)})
    table["x"] = 500 + rng.choice([-10, 10], 400) + rng.normal(size=400)
    high = table.x > 500

    def write(by):
        flipped = table.site == "B/1" if by == "site" else table.month == 2
        table["label"] = np.where(high ^ flipped, "=high", "low, très")
        table.to_csv("t.csv", index=False)
        table.drop(columns="label").to_csv("new.csv", index=False, sep=";", decimal=",")
        cli("init t.csv")
        return table

    return write


def predicted(text):
    # An apostrophe keeps a spreadsheet from running the label as a formula.
    return pd.read_csv(io.StringIO(text)).prediction.str.removeprefix("'").tolist()


@pytest.mark.slow
def test_the_sensor_example_runs_as_its_readme_says(cli, tmp_path):
    runpy.run_path(SENSORS / "make_table.py")["main"](tmp_path)
    lines = [
        line
        for line in (SENSORS / "README.md").read_text().splitlines()
        if line.startswith("fedcl ")
    ]
    assert [line.split()[1] for line in lines] == ["init", "describe", "compare", "run", "predict"]
    for line in lines:
        trains = line.split()[1] in ("compare", "run")
        cli(line.removeprefix("fedcl ") + " --set schedule.rounds_per_task=2" * trains)
    found = describe(fedcl.load_scenario("scenario.yaml"))["clients"]
    assert [len(client["tasks"]) for client in found] == [6] * 12
    july = pd.read_csv("july.csv").condition
    right = (pd.read_csv("predictions.csv").prediction == july).mean()
    assert right > july.value_counts(normalize=True).max() + 0.1


def test_each_row_gets_its_own_clients_model_without_the_training_file(cli, opposed):
    table = opposed("site")
    cli(f"run scenario.yaml --out r --method local {SHORT}")
    Path("t.csv").unlink()
    assert predicted(cli("predict r new.csv")) == table.label.tolist()
    as_a = np.array(predicted(cli("predict r new.csv --client A")))
    assert ((as_a == table.label) == (table.site == "A")).all()
    assert "Did you mean 'B/1'" in cli("predict r new.csv --client B1", 2)
    assert "only keys of `data`" in cli("predict r new.csv --set seed=1", 2)
    table[:0].to_csv("none.csv", index=False)
    assert "none.csv" in cli("predict r none.csv", 2)

    result = fedcl.load_run("r")
    model = result.model(client="B/1")
    assert (model.columns, model.labels) == (("x",), ("=high", "low, très"))
    assert model(torch.tensor([[490.0], [510.0]])).argmax(1).tolist() == [0, 1]
    assert model.predict(pd.DataFrame({"X": [510]})) == ["low, très"]
    with pytest.raises(ValueError, match="name a client"):
        result.model()

    # A site's state folder holds these files, and only its own model.
    shutil.copytree("r", "site", ignore=shutil.ignore_patterns("*.csv", "summary.json", "B*"))
    Path("site/site.json").write_text(json.dumps({"format": 1, "client": "A"}))
    assert predicted(cli("predict site new.csv")) == as_a.tolist()
    Path("site/site.json").write_text(json.dumps({"format": 3}))
    assert "Upgrade fedcl" in cli("predict site new.csv", 2)


def test_names_that_differ_in_case_keep_their_models_on_any_file_system(cli, opposed):
    twins = {"site": {"B/1": "a"}, "month": {1: "É x", 2: "É X"}}
    opposed("site").replace(twins).to_csv("t.csv", index=False)
    options = f"{SHORT} --set data.match_case=true --set tasks.setting=task"
    cli(f"run scenario.yaml --out r --method apd {options}")
    saved = sorted(file.relative_to("r/clients").as_posix() for file in Path("r").glob("*/*/*%*"))
    assert saved == [
        f"{client}/%C3%89%20{task}.safetensors" for client in ("%41", "a") for task in ("%58", "x")
    ]
    result, high = fedcl.load_run("r"), pd.DataFrame({"x": [510]})
    assert result.model("A", "É X").predict(high) == ["=high"]
    assert result.model("a", "É X").predict(high) == ["low, très"]


@pytest.mark.parametrize("method", ["cumulative", "apd"])
def test_each_row_gets_its_own_tasks_outputs(cli, opposed, method):
    table = opposed("month")
    longer = f"{SHORT} --set training.lr=0.1 --set training.epochs=4"
    cli(f"run scenario.yaml --out r --method {method} --set tasks.setting=task {longer}")
    assert predicted(cli("predict r new.csv")) == table.label.tolist()
    found = pd.read_csv(io.StringIO(cli("predict r new.csv --task 1 --probabilities")))
    assert found.row.tolist() == list(range(2, 402))
    assert found.filter(like="probability of").sum(axis=1).to_numpy() == pytest.approx(1, abs=1e-5)
    closed = fedcl.load_run("r").model("A", 2)(torch.tensor([[490.0]])).isinf()
    assert closed.tolist() == [[True, True, False, False]]
    table.drop(columns="month").to_csv("new.csv", index=False)
    assert "name a task" in cli("predict r new.csv", 2)
    table.drop(columns="x").to_csv("new.csv", index=False)
    assert "new.csv has no column 'x'" in cli("predict r new.csv", 2)


def test_predictions_repeat_the_runs_own_score(cli):
    cli("init")
    alone = "--set tasks.count=1 --set clients.count=1 --set data.standardize=true"
    cli(f"run scenario.yaml --out r {alone} {SHORT}")
    result = fedcl.load_run("r")
    digits = result.scenario.data.read()
    rows = prepare(result.scenario, torch.device("cpu"))[1].rows(0, 0, "test")
    np.savez("new.npz", x=digits.inputs[rows, 0])
    right = pd.read_csv(io.StringIO(cli("predict r new.npz"))).prediction == digits.labels[rows]
    assert right.mean() == pytest.approx(result.metrics["final"])


def test_images_go_from_init_to_predictions(cli, monkeypatch):
    monkeypatch.setattr("fedcl.data.own.guess_encoder.find_spec", lambda name: None)
    for name, colour in (("red", (200, 0, 0)), ("blue", (0, 0, 200))):
        Path("images", name).mkdir(parents=True)
        for at in range(15):
            Image.new("RGB", (4, 4), colour).save(f"images/{name}/{at}.png")
    Image.new("RGB", (50, 20), (190, 9, 9)).save("new.jpg")
    Path("sub").mkdir()
    cli("init images --out sub/s.yaml")
    cli(f"run sub/s.yaml --out r {SHORT}")
    assert predicted(cli("predict r new.jpg")) == ["red"]
    assert predicted(cli("predict r images")) == ["blue"] * 15 + ["red"] * 15


def test_nothing_is_overwritten_and_nothing_is_written_that_cannot_run(cli):
    dates = [f"01/0{1 + at % 2}/2024" for at in range(40)]
    odd = {
        "When?": dates,
        "a: #b": [n * n % 41 for n in range(40)],
        "true": [n / 4 for n in range(40)],
        "no": list("xxyy") * 10,
    }
    pd.DataFrame(odd).to_csv("my data.csv", index=False)
    assert "data.date_format" in cli("init 'my data.csv'", 2)
    assert not Path("scenario.yaml").exists()
    cli("""init 'my data.csv' --set 'data.date_format="%d/%m/%Y"'""")
    data, before = fedcl.load_scenario("scenario.yaml").data, Path("scenario.yaml").read_text()
    assert (data.label, data.task, data.features) == ("no", "When?", ("a: #b", "true"))
    cli("describe scenario.yaml")
    assert "exists already" in cli("init", 2)
    assert Path("scenario.yaml").read_text() == before
    assert "no trained model" in cli("predict . 'my data.csv'", 2)


def test_a_run_goes_on_with_next_months_rows(cli, opposed):
    table = opposed("month")
    Path("scenario.yaml").write_text(
        re.sub(r"rounds_per_task: \d+", "rounds_per_task: 3", Path("scenario.yaml").read_text())
    )
    cli("run scenario.yaml --out r")
    before = json.loads(Path("r/data.json").read_text())
    later = table[:100].assign(month=3, x=600.0, label="off", site=["A", "0 new"] * 50)
    pd.concat([table[1:], later]).to_csv("t.csv", index=False)
    cli("resume r --extend scenario.yaml")
    result = fedcl.load_run("r")
    assert result.summary["rounds"] == 9
    assert json.loads(Path("r/data.json").read_text())["scaling"] == before["scaling"]
    change, new_label = json.loads(Path("r/data.json").read_text())["agreement"]["changes"]
    assert "in task 1" in change
    assert new_label == "Task 3 brings the label 'off'."
    assert result.model("0 new").predict(pd.DataFrame({"x": [600]})) == ["off"]


def test_init_says_each_note_once_and_names_commands_that_run(cli, capsys):
    rows = "".join(f"{at};{'ab'[at % 2]}\n" for at in range(40))
    Path("t.csv").write_text(f"Temp °C;label\n{rows}", encoding="cp1252")
    assert main(["init", "t.csv"]) == 0
    out, err = capsys.readouterr()
    assert err.count("is read as Windows-1252") == 1
    _, describing, _, running, _ = out.splitlines()[-1].split("`")
    assert "Temp °C" in cli(describing.removeprefix("fedcl "))
    assert running == "fedcl run scenario.yaml"


def test_a_count_that_the_client_column_overrules_gets_a_note(cli, opposed):
    opposed("site")

    def notes(options=""):
        return json.loads(cli(f"describe scenario.yaml --json {options}"))["notes"]

    (note,) = notes("--set clients.count=7")
    assert "clients.count is 7, but the client column names 2" in note
    assert notes() == notes("--set clients.count=2") == []
    assert notes("--set clients.count=7 --set clients.partition=iid") == []


def test_a_class_given_as_a_method_is_pointed_to_its_key(cli):
    assert "--set learner=mine:Anchored" in cli("run quickstart --method mine:Anchored", status=2)
