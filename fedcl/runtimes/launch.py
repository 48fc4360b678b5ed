"""From a scenario to a simulated run."""

from pathlib import Path
from typing import Any

import torch

from fedcl.core.errors import InputError, suggest
from fedcl.data import Streams, build_streams
from fedcl.results import LogWatcher, Result, RunFolder, Watcher, load_run
from fedcl.runtimes.local import LocalRuntime
from fedcl.scenario import Scenario
from fedcl.server import Plan, conduct


def launch(
    scenario: Scenario,
    out: Path,
    *,
    device: str = "auto",
    runtime: str = "local",
    cohort: int | None = None,
    watch: Watcher | None = None,
) -> Result:
    if runtime != "local":
        raise InputError(f"unknown runtime '{runtime}'. {suggest(runtime, ['local'])}")
    if cohort is not None and cohort < 1:
        raise InputError(f"a cohort holds one client or more, not {cohort}")
    plan, streams = prepare(scenario, choose_device(device))
    clients = LocalRuntime(plan, streams, cohort)
    with RunFolder(out).claim() as folder:
        conduct(plan, clients, folder, watch or LogWatcher())
    return load_run(out)


def describe(scenario: Scenario) -> dict[str, Any]:
    """Check all that a run would, and say who holds what."""
    plan, streams = prepare(scenario, torch.device("cpu"))
    notes = [*plan.notes, *LocalRuntime(plan, streams).facts()["notes"]]
    return streams.describe() | {"notes": notes, "parameters": plan.layout.parameters}


def prepare(scenario: Scenario, device: torch.device) -> tuple[Plan, Streams]:
    clients = scenario.clients
    streams = build_streams(
        scenario.data, scenario.tasks, clients.partition, clients.count, scenario.seed
    )
    return Plan(scenario, streams.catalog, streams.roster, device), streams


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Choose from: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no CUDA device")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    return torch.device("cuda", torch.cuda.current_device())
