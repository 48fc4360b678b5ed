"""Every output of a private simulation says that it gives no privacy. Real runs say what holds."""

import json

import pytest
from safetensors import safe_open

import fedcl
from fedcl.cli import main
from fedcl.scenario import dump_scenario
from tests.privacy.test_second_year import scenario, write_table
from tests.sites.conftest import federation  # noqa: F401

NONE = "A simulation shows what privacy costs, and gives none"


@pytest.fixture
def private(tmp_path, monkeypatch):
    """A scenario that saves clients' own models too, as an object and as `private.yaml`."""
    monkeypatch.chdir(tmp_path)
    given = scenario(
        write_table(tmp_path / "rows.csv"),
        [2025],
        ["ill", "well"],
        schedule={"rounds_per_task": 1},
        evaluation={"also": ["local"]},
    )
    (tmp_path / "private.yaml").write_text(dump_scenario(given))
    return given


def fedcl_says(capsys, command):
    assert main(command.split()) == 0
    return capsys.readouterr()


def statements(folder):
    found = []
    for file in [folder / "model.safetensors", *folder.glob("clients/**/*.safetensors")]:
        with safe_open(file, "pt") as model:
            found.append(model.metadata()["privacy"])
    return found


def test_a_run_and_its_predictions(private, tmp_path, capsys):
    run = tmp_path / "run"
    assert NONE in fedcl_says(capsys, "run private.yaml --out run --device cpu").out
    assert NONE in fedcl.load_run(run).summary["privacy"]["statement"]
    assert (run / "report.html").read_text().count(NONE) >= 2, "at the top, and under the table"
    assert [NONE in said for said in statements(run)] == [True] * 3
    predicted = fedcl_says(capsys, "predict run rows.csv --task 2025")
    assert NONE in predicted.err
    assert predicted.out.startswith("row,prediction")


def test_a_comparison(private, tmp_path, capsys):
    command = "compare private.yaml --out all --jobs 1 --device cpu"
    assert NONE in fedcl_says(capsys, command).out
    for name in ("md", "csv", "json"):
        assert NONE in (tmp_path / "all" / f"comparison.{name}").read_text()
    assert NONE in (tmp_path / "all" / "report.html").read_text()
    typeset = (tmp_path / "all" / "comparison.tex").read_text().partition(r"\begin{tabular}")[2]
    assert NONE in typeset


def test_a_tuning(private, tmp_path, capsys):
    said = fedcl_says(capsys, "tune private.yaml --trials 1 --out search --device cpu")
    assert NONE in said.out
    for name in ("trials.csv", "search.json"):
        assert NONE in (tmp_path / "search" / name).read_text()


def test_tensorboard(private, tmp_path):
    pytest.importorskip("tensorboard")
    fedcl.run(private, "run", overrides={"logging.tensorboard": True}, device="cpu")
    (events,) = (tmp_path / "run" / "tensorboard").iterdir()
    assert NONE.encode() in events.read_bytes()


@pytest.mark.slow
def test_mlflow(private, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    mlflow = pytest.importorskip("mlflow")
    fedcl.run(private, "run", overrides={"logging.mlflow": True}, device="cpu")
    client = mlflow.MlflowClient(f"sqlite:///{tmp_path / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("fedcl").experiment_id])
    assert NONE in run.data.tags["privacy"]


def test_real_sites_say_what_guarantee_they_have(private, tmp_path, federation, capsys):  # noqa: F811
    result = federation.run(private)
    guarantee = "Differential privacy for each training row, over all tasks: epsilon"
    assert result.summary["privacy"]["statement"].startswith(f"{guarantee} 20 at delta 1e-05.")
    said = {*statements(result.path), *statements(tmp_path / "site-0")}
    assert said == {f"{guarantee} at most 20 at delta 1e-05."}
    for folder in ("out", "site-0"):
        assert guarantee in fedcl_says(capsys, f"predict {folder} rows.csv --task 2025").err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("varied", "units"),
    [
        ([], ["example", None]),
        (["privacy.clip=1,2"], ["example", "example", None]),
        (["privacy=null,{unit: example, epsilon: 2}"], [None, "example"]),
    ],
)
def test_a_comparison_has_one_row_without_privacy(private, tmp_path, varied, units):
    flags = [f"--vary={text}" for text in varied]
    assert main(["compare", "private.yaml", "--out", "all", "--jobs", "1", *flags]) == 0
    rows = json.loads((tmp_path / "all" / "comparison.json").read_text())["rows"]
    assert [(row["privacy_unit"], row["status"]) for row in rows] == [
        (u, "finished") for u in units
    ]
