"""A run's figures as an MLflow run."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from fedcl.results.folder import RunFolder

if TYPE_CHECKING:
    from fedcl.scenario import Scenario

_STATUS = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
_LONGEST_SETTING = 6000
"""MLflow's limit."""
_SEND_EVERY_S = 2.0


class MLflow:
    """A `Tracker` that logs to MLflow.

    A resume continues the same MLflow run. An extension starts a new one, because MLflow does not
    let a run's settings change.
    """

    def __init__(self, scenario: "Scenario", settings: dict[str, Any], folder: Path) -> None:
        _configure()
        from mlflow import MlflowClient
        from mlflow.entities import Param

        params = {key: str(value)[:_LONGEST_SETTING] for key, value in settings.items()}
        uri = os.environ.get("MLFLOW_TRACKING_URI")
        file = Path("mlflow.db").absolute()
        # The runs of a comparison would otherwise all create the database's tables at once.
        with nullcontext() if uri else FileLock(f"{file}.lock", timeout=120):
            self._client: Any = MlflowClient(uri or f"sqlite:///{file.as_posix()}")
            run = self._earlier_run(folder, params) or self._new_run(scenario, folder)
        self._id = run.info.run_id
        RunFolder(folder).write_json("mlflow.json", {"run_id": self._id})
        self._client.update_run(self._id, status="RUNNING")
        self._client.log_batch(self._id, params=[Param(*pair) for pair in params.items()])
        # MLflow cannot take a figure back, so a round that is played again is not sent again.
        self._held = {
            (name, point.step, point.value)
            for name in run.data.metrics
            for point in self._client.get_metric_history(self._id, name)
        }
        self._waiting: list[Any] = []
        self._next_send = 0.0

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        """Queue the values that MLflow lacks, and send the queue every few seconds."""
        from mlflow.entities import Metric

        now = round(time.time() * 1000)
        for name, value in figures.items():
            if (name, step, value) not in self._held:
                self._waiting.append(Metric(name, value, now, step))
        if time.monotonic() >= self._next_send:
            self._send()

    def describe(self, name: str, text: str) -> None:
        """Set a tag."""
        self._client.set_tag(self._id, name, text)

    def close(self, status: str) -> None:
        """Send what is queued, and set the MLflow run's status."""
        self._send()
        self._client.set_terminated(self._id, _STATUS[status])

    def _send(self) -> None:
        self._client.log_batch(self._id, metrics=self._waiting)
        self._waiting = []
        self._next_send = time.monotonic() + _SEND_EVERY_S

    def _earlier_run(self, folder: Path, params: dict[str, str]) -> Any:
        from mlflow.exceptions import MlflowException

        with suppress(OSError, ValueError, KeyError, MlflowException):
            run = self._client.get_run(json.loads((folder / "mlflow.json").read_bytes())["run_id"])
            if run.info.lifecycle_stage == "active" and run.data.params in (params, {}):
                return run
        return None

    def _new_run(self, scenario: "Scenario", folder: Path) -> Any:
        from mlflow.exceptions import MlflowException

        name = scenario.logging.experiment
        try:
            experiment = self._client.create_experiment(name)
        except MlflowException:
            if (found := self._client.get_experiment_by_name(name)) is None:
                raise
            experiment = found.experiment_id
        tags = {"fedcl.folder": str(folder.absolute())}
        return self._client.create_run(experiment, tags=tags, run_name=scenario.name)


def _configure() -> None:
    """MLflow reads these when it is imported."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    # By default a server that is down would hold the run up for minutes.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
