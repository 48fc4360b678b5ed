"""Passes a run's progress on to TensorBoard and MLflow, as a scenario's `logging` asks.

The run folder is the record and the trackers hold copies, so their failures do not stop a run.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedcl.core.errors import InputError
from fedcl.results.privacy import statement
from fedcl.results.result import load_run
from fedcl.results.tables import read_rows
from fedcl.results.trackers.mlflow import MLflow
from fedcl.results.trackers.tensorboard import TensorBoard
from fedcl.results.watch import Watcher

if TYPE_CHECKING:
    from fedcl.scenario import Scenario

_FIGURES = ("train_loss", "score")


class Tracker(Protocol):
    """An experiment tracker that is open for one run."""

    def log(self, step: int, figures: Mapping[str, float]) -> None:
        """Record named values at a round."""

    def describe(self, name: str, text: str) -> None:
        """Record a sentence about the run, in place of an earlier one of that name."""

    def close(self, status: str) -> None:
        """End the record. `status` is `finished`, `interrupted` or `failed`."""


_TRACKERS: dict[str, Callable[["Scenario", dict[str, Any], Path], Tracker]] = {
    "tensorboard": TensorBoard,
    "mlflow": MLflow,
}
"""By the name that its key under `logging`, its module and its extra have in common."""


def check_trackers(scenario: "Scenario") -> None:
    """Refuse a scenario that asks for a tracker which is not installed."""
    for name in _asked(scenario):
        if find_spec(name) is None:
            message = f"this needs the '{name}' extra: pip install \"fedcl[{name}]\""
            raise InputError(message, f"logging.{name}")


@contextmanager
def tracked(watch: Watcher, scenario: "Scenario", folder: Path) -> Iterator[Watcher]:
    """A watcher that tells both `watch` and the trackers. The block must write the summary."""
    check_trackers(scenario)
    tracking = _Tracking(watch, scenario, folder)
    status = "failed"
    try:
        yield tracking
        status = "finished"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        tracking.end(status)


class _Tracking(Watcher):
    """Tells a watcher and the open trackers, and drops any tracker that fails."""

    def __init__(self, watch: Watcher, scenario: "Scenario", folder: Path) -> None:
        self._watch = watch
        self._scenario = scenario
        self._folder = folder
        self._open: dict[str, Tracker] = {}

    def begin(self, rounds: int, done: int) -> None:
        for name in _asked(self._scenario):
            with self._surviving(name):
                settings = _settings(self._scenario)
                self._open[name] = _TRACKERS[name](self._scenario, settings, self._folder)
                self._describe_privacy(self._open[name])
                # Before a resume, the tracker may have missed rounds that the checkpoint has.
                for number, *row in read_rows(self._folder, "rounds", "round", *_FIGURES):
                    self._open[name].log(number, _of_round(*row))
        self._watch.begin(rounds, done)

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                tracker.log(number, _of_round(train_loss, score))
        self._watch.round(number, train_loss, score)

    def note(self, text: str) -> None:
        self._watch.note(text)

    def end(self, status: str) -> None:
        for name, tracker in list(self._open.items()):
            with self._surviving(name):
                if status == "finished":
                    summary = load_run(self._folder).summary
                    tracker.log(summary["rounds"], _of_summary(summary))
                self._describe_privacy(tracker)
                tracker.close(status)

    def _describe_privacy(self, tracker: Tracker) -> None:
        if self._scenario.privacy:
            tracker.describe("privacy", statement(load_run(self._folder).summary["privacy"]))

    @contextmanager
    def _surviving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._open.pop(name, None)
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            self.note(f"Logging to {name} has stopped, and the run goes on without it. {reason}")


def _asked(scenario: "Scenario") -> list[str]:
    return [name for name in _TRACKERS if getattr(scenario.logging, name)]


def _of_round(*values: float | None) -> dict[str, float]:
    return {name: x for name, x in zip(_FIGURES, values, strict=True) if x is not None}


def _of_summary(summary: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{section}/{name}": value
        for section in ("metrics", "communication", "time")
        for name, value in summary[section].items()
        if isinstance(value, int | float)
    }


def _settings(scenario: "Scenario") -> dict[str, Any]:
    """What decides the result, by dotted key. Each value is a number, a truth value or text."""
    from fedcl.scenario import portable

    def leaves(node: Any, *key: str) -> Iterator[tuple[str, Any]]:
        if isinstance(node, dict):
            for name, value in node.items():
                yield from leaves(value, *key, name)
        else:
            yield ".".join(key), node if isinstance(node, str | int | float) else json.dumps(node)

    return dict(leaves({"method": scenario.method, **portable(scenario)}))
