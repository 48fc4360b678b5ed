import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import fedcl
from fedcl.cli import main
from fedcl.results import LogWatcher
from fedcl.results.trackers.tensorboard import TensorBoard
from fedcl.runner.simulation import launch
from tests.server.federation import scenario


class Stop(LogWatcher):
    """Stops at once after round 3, which the checkpoint of round 2 does not have."""

    def round(self, number, train_loss, score):
        if number == 3:
            raise KeyboardInterrupt


def logged(rounds=5, **logging):
    schedule = {"rounds_per_task": rounds}
    return scenario(name="mine", logging=logging, schedule=schedule, checkpoint={"every": 2})


def interrupt(given, out):
    with pytest.raises(KeyboardInterrupt):
        launch(fedcl.load_scenario(given), out, device="cpu", watch=Stop())


def losses(result):
    return list(zip(result.rounds["round"], result.rounds["train_loss"], strict=True))


def events(folder):
    """Nothing is purged in reading, so that a round that was logged twice shows."""
    pytest.importorskip("tensorboard")
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), purge_orphaned_data=False).Reload()


def test_tensorboard_has_each_round_once_across_a_resume(tmp_path):
    plugin = pytest.importorskip("tensorboard.plugins.hparams.metadata")
    interrupt(logged(tensorboard=True), tmp_path)
    assert [point.step for point in events(tmp_path).Scalars("train_loss")] == [1, 2, 3]
    result = fedcl.resume(tmp_path, device="cpu")
    found = events(tmp_path)
    points = [(point.step, pytest.approx(point.value)) for point in found.Scalars("train_loss")]
    assert points == losses(result)
    assert [p.value for p in found.Scalars("metrics/final")] == [
        pytest.approx(result.metrics["final"])
    ]
    content = found.PluginTagToContent("hparams")[plugin.SESSION_START_INFO_TAG]
    settings = plugin.parse_session_start_info_plugin_data(content).hparams
    assert settings["training.batch_size"].number_value == 10


def test_a_tracker_that_fails_does_not_lose_the_run(tmp_path, monkeypatch, caplog):
    pytest.importorskip("tensorboard")

    def log(self, step, figures):
        if step > 1:
            raise OSError("no space left")

    monkeypatch.setattr(TensorBoard, "log", log)
    result = fedcl.run(logged(tensorboard=True), tmp_path, device="cpu")
    assert (result.summary["status"], result.summary["rounds"]) == ("finished", 5)
    assert caplog.text.count("no space left") == 1


@pytest.mark.parametrize("extra", ["tensorboard", "mlflow"])
def test_a_missing_extra_is_named_before_training(tmp_path, monkeypatch, capsys, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    out = tmp_path / "run"
    assert main(["run", "quickstart", "--set", f"logging.{extra}=true", "--out", str(out)]) == 2
    assert f'pip install "fedcl[{extra}]"' in capsys.readouterr().err
    assert not out.exists()


@pytest.mark.slow
def test_mlflow_keeps_one_run_across_a_resume(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    mlflow, out = pytest.importorskip("mlflow"), Path("run")
    interrupt(logged(mlflow=True, experiment="trial"), out)
    client = mlflow.MlflowClient(f"sqlite:///{(tmp_path / 'mlflow.db').as_posix()}")

    def runs():
        found = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
        return sorted(found, key=lambda run: run.info.start_time)

    def curve(run):
        points = client.get_metric_history(run.info.run_id, "train_loss")
        return sorted((point.step, point.value) for point in points)

    assert [(run.info.status, len(curve(run))) for run in runs()] == [("KILLED", 3)]
    result = fedcl.resume(out, device="cpu")
    (run,) = runs()
    assert (run.info.status, run.info.run_name, curve(run)) == ("FINISHED", "mine", losses(result))
    assert run.data.metrics["metrics/final"] == result.metrics["final"]
    assert run.data.params["training.batch_size"] == "10"

    longer = fedcl.resume(out, extend=logged(6, mlflow=True, experiment="trial"), device="cpu")
    assert [curve(run) for run in runs()] == [losses(longer)[:5], losses(longer)]


OFFLINE = """
import json, sys
tried = []

def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "socket.sendto"):
        tried.append(repr(arguments))
        raise OSError("refused by the test")

sys.addaudithook(refuse)
import fedcl
fedcl.run(json.loads(sys.argv[1]), "run", device="cpu")
telemetry = sys.modules["mlflow.telemetry"].get_telemetry_client()
print(json.dumps([tried, telemetry is not None]))
"""


@pytest.mark.slow
def test_the_trackers_connect_to_nothing(tmp_path):
    if find_spec("mlflow") is None:
        pytest.skip("needs the mlflow extra")
    # MLflow keeps quiet by itself where it sees pytest or CI, so it is shown neither.
    bare = {
        key: os.environ[key] for key in ("PATH", "PYTHONPATH", "SYSTEMROOT") if key in os.environ
    }
    given = json.dumps(logged(1, mlflow=True, tensorboard=True))
    said = subprocess.check_output(
        [sys.executable, "-c", OFFLINE, given], cwd=tmp_path, env=bare | {"HOME": str(tmp_path)}
    )
    assert json.loads(said) == [[], False]
    assert (tmp_path / "run" / "mlflow.json").exists()
