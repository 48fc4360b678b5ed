"""Starts, resumes and describes simulated runs: `fedcl.run`, `fedcl.resume` and their commands."""

import os
import re
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcl.client.worker import Worker
from fedcl.core.errors import InputError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.core.trust import opening
from fedcl.data import Streams
from fedcl.executor import choose_device, prepare
from fedcl.models.memory import check_round_fits
from fedcl.report.reporting import reported
from fedcl.results import LogWatcher, Result, RunFolder, Watcher, load_run
from fedcl.results.trackers import check_trackers
from fedcl.runner.agreed import prepare_again, write_placements
from fedcl.runner.estimate import estimate
from fedcl.runner.predictions import write_predictions
from fedcl.runner.reference import write_reference
from fedcl.runtimes.local import LocalRuntime
from fedcl.runtimes.ray import RayOptions, RayRuntime, RuntimeChoice, connect, ray_options
from fedcl.runtimes.ray.own_code import check_importable
from fedcl.scenario import Overrides, Scenario, ScenarioSource, dump_scenario, located
from fedcl.scenario.comparison import as_begun_in
from fedcl.scenario.objects import give_model_again
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server import checkpoint, rollback
from fedcl.server.coverage import check_new_run
from fedcl.server.loop import is_finished, reopen, run_to_end
from fedcl.server.runtime import how_it_runs
from fedcl.training.context import TrainingContext

_ROUNDING = ("device", "runtime", "threads", "cohort", "workers", "worker_threads")
"""The facts about a run's environment that can change its floating-point rounding."""


def run(
    scenario: ScenarioSource,
    out: str | os.PathLike[str] | None = None,
    *,
    method: str | None = None,
    overrides: Overrides = (),
    seed: int | None = None,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
) -> Result:
    """Run a scenario (a file, a shipped name, a mapping or a `Scenario`) and return its result.

    In a mapping or in `overrides`, `data` may be a data frame or a data set, and `model` a function
    or a class. The run is written to `out`, by default a new folder under `runs/`. Bad input raises
    `InputError` before training, and a run that cannot go on raises `RunError`. `runtime` is
    `local`, `ray`, or a mapping such as `{"kind": "ray", "workers": 4, "gpus": 0.25}`.
    """
    with located(scenario, method=method, overrides=overrides, seed=seed) as checked:
        folder = choose_folder(out, checked.name)
        return launch(checked, folder, device=device, runtime=runtime, cohort=cohort)


@explaining_out_of_memory()
def launch(
    scenario: Scenario,
    out: Path,
    *,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
    watch: Watcher | None = None,
) -> Result:
    """Simulate a scenario that is loaded already, and write the run to the folder `out`."""
    check_trackers(scenario)
    ray = ray_options(runtime)
    watch = watch or LogWatcher()
    resolved, streams = prepare(scenario, choose_device(device))
    check_new_run(resolved)  # now, so that a refusal leaves no folder in the way of the next try
    with (
        _open_runtime(resolved, streams, out, cohort, ray, note=watch.note) as clients,
        RunFolder(out).claim(scenario=dump_scenario(scenario)) as folder,
        closing(clients),  # only once the folder is ours, because this deletes spilled states
        reported(folder, resolved, streams, watch) as watch,
    ):
        write_placements(folder.path, streams)
        resolved = write_reference(folder, resolved, streams, watch.note)
        write_predictions(folder, resolved, streams, run_to_end(resolved, clients, folder, watch))
    return replace(load_run(out), _data=scenario.data)


def resume(
    path: str | os.PathLike[str],
    *,
    extend: ScenarioSource | None = None,
    data: Any = None,
    model: Callable[..., Any] | None = None,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
    trust_code: bool = False,
) -> Result:
    """Go on with the run in `path` from its last checkpoint.

    `extend` is a scenario that differs from the run's only by added tasks, rounds or clients.
    `data` and `model` are the objects that the run was given, which its folder does not hold.
    `trust_code` lets the run's own code run even if this user has not run it before.
    """
    if model is not None:
        give_model_again(Path(path).expanduser(), model, trust_code)
    return relaunch(
        Path(path),
        LogWatcher(),
        extend,
        data=data,
        device=device,
        runtime=runtime,
        cohort=cohort,
        trust_code=trust_code,
    )


@explaining_out_of_memory()
def relaunch(
    path: Path,
    watch: Watcher,
    extend: ScenarioSource | None = None,
    *,
    data: Any = None,
    device: str = "auto",
    runtime: RuntimeChoice = "local",
    cohort: int | None = None,
    trust_code: bool = False,
) -> Result:
    """As `resume`, with a `Watcher` that is told of the run's progress."""
    ray = ray_options(runtime)
    out = path.expanduser()
    rollback.check_whole(out)
    if not (out / "scenario.yaml").is_file():
        raise InputError(f"{out} holds no run to resume: it has no scenario.yaml")
    if (out / "sites.json").is_file():
        raise InputError(f"{out} holds a run with real sites. Start its server again to resume it.")
    with RunFolder(out).claim(resume=True) as folder:
        finished = is_finished(out)
        if finished and extend is None and not _lost_last_checkpoint(out):
            watch.note("This run is finished already.")
            return load_run(out, trust_code=trust_code)
        # An extension is a scenario that the user names, as for `run`. Own data is imported only
        # when it is read, so `prepare` belongs inside.
        source = out / "scenario.yaml" if extend is None else extend
        with (
            opening(out, trust_code or extend is not None),
            located(source, overrides={} if data is None else {"data": data}) as scenario,
        ):
            begun = as_begun_in(scenario, out)
            resolved, streams = prepare_again(begun, choose_device(device), out, watch.note)
            saved = reopen(out, resolved, extend is not None, watch.note)
        if saved is None:
            watch.note("There is no checkpoint, so the run starts again.")
        elif finished and saved[0].finished:
            watch.note("This run is finished already, and the scenario adds nothing to it.")
            return load_run(out, trust_code=trust_code)
        before = saved[0].facts if saved else {}
        cohort = before.get("cohort_asked") if cohort is None else cohort
        with (
            _open_runtime(resolved, streams, out, cohort, ray, note=watch.note) as clients,
            closing(clients),
        ):
            now = how_it_runs(resolved, clients)
            for key in _ROUNDING:
                if key in before and key in now and before[key] != now[key]:
                    change = f"{key.replace('_', ' ')} changed from {before[key]} to {now[key]}"
                    watch.note(f"The {change}, so rounding may differ.")
            write_placements(folder.path, streams)
            resolved = write_reference(folder, resolved, streams, watch.note)
            with reported(folder, resolved, streams, watch) as live:
                state = run_to_end(resolved, clients, folder, live, saved)
                write_predictions(folder, resolved, streams, state)
    return replace(load_run(out, trust_code=trust_code), _data=scenario.data)


def choose_folder(out: str | os.PathLike[str] | None, name: str) -> Path:
    """`out`, or else a new path directly under `runs/`, whatever characters `name` holds."""
    if out is not None:
        return Path(out).expanduser()
    slug = re.sub(r"\W+", "-", name)[:48].strip("-") or "run"
    # The random end keeps apart runs that start in the same second.
    return Path("runs", f"{slug}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def _lost_last_checkpoint(out: Path) -> bool:
    """Whether a finished run's last checkpoint is gone. An extension needs it made again."""
    with suppress(InputError):
        saved = checkpoint.load(out, torch.device("cpu"), lambda note: None)
        return saved is not None and not saved[0].finished
    return False


@contextmanager
def _open_runtime(
    resolved: ResolvedScenario,
    streams: Streams,
    out: Path,
    cohort: int | None,
    ray: RayOptions | None,
    *,
    note: Callable[[str], None],
) -> Iterator[LocalRuntime]:
    if cohort is not None and cohort < 1:
        raise InputError(f"a cohort holds one client or more, not {cohort}")
    _check_memory(resolved)
    if ray is None:
        yield LocalRuntime(resolved, streams, out, cohort)
        return
    check_importable(resolved.scenario)
    with connect(ray) as session:
        clients = RayRuntime(resolved, streams, out, cohort, session, note=note)
        try:
            clients.start()
            yield clients
        finally:
            clients.pool.close()


def _check_memory(resolved: ResolvedScenario) -> None:
    if resolved.strategy.uploads:
        initial = resolved.layout.initial()
        size = sum(initial[name].nbytes for name in resolved.shared)
        check_round_fits(size, resolved.rules.goal, resolved.layout.device)


def describe(scenario: Scenario) -> dict[str, Any]:
    """Make every check that a run would, and say which client holds what and what it will cost."""
    check_trackers(scenario)
    resolved, streams = prepare(scenario, torch.device("cpu"))
    _check_memory(resolved)
    worker = Worker(TrainingContext(resolved, streams))
    found = streams.describe()
    held_out = np.zeros(resolved.roster.sizes.shape[1], np.int64)
    for client in found["clients"]:
        held_out[: len(client["tasks"])] += [t[scenario.evaluation.split] for t in client["tasks"]]
    return found | {
        "notes": [*resolved.notes, *worker.context.net.notes],
        "parameters": resolved.layout.parameters,
        "estimate": estimate(worker, held_out),
    }
