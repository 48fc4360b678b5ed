"""The models that some metrics compare a run with: trained on all tasks at once, and untrained.

They do not depend on the run's method, so their scores are cached for other runs to use.
"""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock

from fedcl.core.errors import InputError, RunError
from fedcl.data import Streams
from fedcl.data.store import data_folder
from fedcl.metrics.names import NEED_REFERENCE
from fedcl.results import LogWatcher, RunFolder
from fedcl.results.tables import REFERENCE, read_rows
from fedcl.runtimes.local import LocalRuntime
from fedcl.scenario import Scenario, fingerprint
from fedcl.scenario.resolved import ResolvedScenario, resolve
from fedcl.server.coordinator import Coordinator

ReferenceRows = list[list[Any]]


def write_reference(
    folder: RunFolder, resolved: ResolvedScenario, streams: Streams, note: Callable[[str], None]
) -> ResolvedScenario:
    """Write `reference.csv`, if a metric that was asked for needs it.

    This comes before the run's first round, so that an interruption has no results to lose.
    Returns the run, with a note if its reference could not be trained.
    """
    if not set(NEED_REFERENCE) & set(resolved.scenario.evaluation.asked):
        return resolved
    try:
        scenario = joint_scenario(resolved.filled)
        device = resolved.layout.device
        joint = resolve(scenario, resolved.catalog, resolved.roster, device)
        with _cache(joint) as cache:
            rows = _cached(cache, joint) if cache else None
            if rows is None:
                note(f"Training the reference on all tasks at once, for {joint.rounds:,} rounds.")
                rows = _train(joint, streams)
                with suppress(RunError):  # a cache that cannot be written costs only time
                    if cache:
                        _write(RunFolder(cache), rows)
    except (InputError, RunError) as error:
        (folder.path / "reference.csv").unlink(missing_ok=True)
        failure = f"The reference could not be trained: {error}"
        return replace(resolved, notes=(*resolved.notes, failure))
    _write(folder, rows)
    return resolved


def joint_scenario(scenario: Scenario) -> Scenario:
    """The same data, model and training on all tasks at once, under plain synchronous FedAvg."""
    clients = {key: getattr(scenario.clients, key) for key in ("count", "partition", "sampling")}
    kept = "seed", "data", "tasks", "model", "objective", "training"
    values = {
        **{key: getattr(scenario, key) for key in kept},
        "clients": clients,
        "learner": "joint",
        "schedule": {"kind": "sync", "rounds_per_task": scenario.schedule.rounds_per_task},
        "evaluation": {"split": scenario.evaluation.split},
    }
    return Scenario.model_validate(values, context={"base": scenario.base})


@contextmanager
def _cache(joint: ResolvedScenario) -> Iterator[Path | None]:
    """The locked cache folder, so that only one of several parallel runs trains the reference."""
    scenario = joint.scenario
    clients = joint.scenario.clients
    parts = scenario.data, scenario.tasks, scenario.model, clients.partition, clients.sampling
    trained = (
        *scenario.training.augment,
        *filter(None, [scenario.training.lr_schedule, scenario.objective]),
    )
    if any(":" in part.kind for part in (*parts, *trained)):  # own code can change under its name
        yield None
        return
    known = version("fedcl"), fingerprint(scenario), joint.catalog.record
    key = hashlib.sha256(json.dumps(known, sort_keys=True).encode()).hexdigest()
    entry = data_folder("references") / key
    with ExitStack() as stack:
        with suppress(OSError):
            entry.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(entry / ".lock"))
        yield entry


def _cached(entry: Path, joint: ResolvedScenario) -> ReferenceRows | None:
    with suppress(InputError):
        rows = list(read_rows(entry, "reference", *REFERENCE))
        return rows if len(rows) == joint.timeline.tasks.sum() else None
    return None


def _write(folder: RunFolder, rows: ReferenceRows) -> None:
    folder.write_table("reference.csv", list(REFERENCE), rows)


def _train(joint: ResolvedScenario, streams: Streams) -> ReferenceRows:
    with (
        TemporaryDirectory(prefix="fedcl-") as scratch,
        RunFolder(scratch).claim() as folder,
        closing(LocalRuntime(joint, streams, folder.path)) as clients,
    ):
        coordinator = Coordinator(joint, clients, folder, LogWatcher())
        while not coordinator.finished:
            coordinator.step()
        first: dict[tuple[Any, ...], float | None] = {}
        last = {}
        places = {}
        columns = "client", "position", "task", "score"
        for client, position, task, score in read_rows(folder.path, "evaluations", *columns):
            places[client, position] = task  # A task that recurs has its scores at each position.
            first.setdefault((client, task), score)
            last[client, task] = score
    return [[c, p, task, first[c, task], last[c, task]] for (c, p), task in places.items()]
