"""fedcl: whole rounds, with the ledger and the run folder's tables."""

import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import fedcl
from benchmarks.workloads import Workload
from fedcl.core.machine import claim_process
from fedcl.results import LogWatcher, Result
from fedcl.runner.simulation import launch


class Ticker(LogWatcher):
    def __init__(self, tick: Callable[[], None]) -> None:
        self.tick = tick

    def begin(self, rounds: int, done: int) -> None:
        self.tick()

    def round(self, number: int, train_loss: float | None, score: float | None) -> None:
        self.tick()


def simulate(
    scenario: Any,
    overrides: Mapping[str, Any],
    device: str,
    tick: Callable[[], None],
    out: str,
    *,
    cohort: int | None = None,
) -> Result:
    claim_process()  # as the command does
    checked = fedcl.load_scenario(scenario, overrides=overrides)
    return launch(checked, Path(out), device=device, cohort=cohort, watch=Ticker(tick))


def play(
    scenario: Any,
    overrides: Mapping[str, Any],
    device: str,
    cohort: int | None,
    tick: Callable[[], None],
) -> float:
    with tempfile.TemporaryDirectory() as out:
        return simulate(scenario, overrides, device, tick, out, cohort=cohort).metrics["final"]


def run(work: Workload, rounds: int, device: str, tick: Callable[[], None]) -> float:
    return play(work.scenario(rounds), {}, device, None, tick)
