"""From a scenario to a simulated run."""

import os
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from fedcl.core.errors import InputError, suggest
from fedcl.data import Streams, build_streams
from fedcl.results import LogWatcher, Result, RunFolder, Watcher, load_run
from fedcl.runtimes.local import LocalRuntime
from fedcl.scenario import Scenario, ScenarioSource, dump_scenario, located
from fedcl.server import Plan, conduct, is_finished, reopen


def launch(
    scenario: Scenario,
    out: Path,
    *,
    device: str = "auto",
    runtime: str = "local",
    cohort: int | None = None,
    watch: Watcher | None = None,
) -> Result:
    plan, streams = prepare(scenario, choose_device(device))
    clients = _start(runtime, plan, streams, out, cohort)
    with RunFolder(out).claim(scenario=dump_scenario(scenario)) as folder, closing(clients):
        conduct(plan, clients, folder, watch or LogWatcher())
    return load_run(out)


def resume(
    path: str | os.PathLike[str],
    *,
    extend: ScenarioSource | None = None,
    device: str = "auto",
    runtime: str = "local",
    cohort: int | None = None,
    watch: Watcher | None = None,
) -> Result:
    """Go on with the run in `path` from its last checkpoint.

    `extend` is a scenario that differs from the run's only by added tasks, rounds or clients.
    """
    out, watch = Path(path).expanduser(), watch or LogWatcher()
    if not (out / "scenario.yaml").is_file():
        raise InputError(f"{out} holds no run to resume: it has no scenario.yaml")
    if (out / "sites.json").is_file():
        raise InputError(f"{out} holds a run with real sites. Start its server again to resume it.")
    with RunFolder(out).claim(resume=True) as folder:
        if extend is None and is_finished(out):
            watch.note("This run is finished already.")
            return load_run(out)
        with located(out / "scenario.yaml" if extend is None else extend) as scenario:
            plan, streams = prepare(scenario, choose_device(device))
            saved = reopen(out, plan, extend is not None, watch.note)
        before = saved[0].facts if saved else {}
        with closing(
            _start(runtime, plan, streams, out, cohort or before.get("cohort_asked"))
        ) as clients:
            now = clients.facts()
            for key in ("runtime", "threads", "cohort"):
                if before.get(key, now[key]) != now[key]:
                    watch.note(
                        f"The {key} changed from {before[key]} to {now[key]}, so rounding may differ."
                    )
            conduct(plan, clients, folder, watch, saved)
    return load_run(out)


def _start(name: str, plan: Plan, streams: Streams, out: Path, cohort: int | None) -> LocalRuntime:
    if name != "local":
        raise InputError(f"unknown runtime '{name}'. {suggest(name, ['local'])}")
    if cohort is not None and cohort < 1:
        raise InputError(f"a cohort holds one client or more, not {cohort}")
    return LocalRuntime(plan, streams, out, cohort)


def describe(scenario: Scenario) -> dict[str, Any]:
    """Check all that a run would, and say who holds what."""
    plan, streams = prepare(scenario, torch.device("cpu"))
    notes = [*plan.notes, *LocalRuntime(plan, streams, Path()).facts()["notes"]]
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
    return torch.device("cuda", torch.cuda.current_device())
