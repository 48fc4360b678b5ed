"""A run from its first file to its last."""

import time

from fedcl.core.errors import RunError
from fedcl.results import RunFolder, Watcher
from fedcl.server.coordinator import Coordinator
from fedcl.server.outputs import Status, write_inputs, write_models, write_summary
from fedcl.server.plan import Plan
from fedcl.server.runtime import Runtime


def conduct(plan: Plan, runtime: Runtime, folder: RunFolder, watch: Watcher) -> None:
    """Run to the end in a folder that the caller has claimed."""
    started = time.perf_counter()
    coordinator = Coordinator(plan, runtime, folder, watch)

    def summarise(status: Status, error: str | None = None) -> None:
        wall_s = time.perf_counter() - started
        write_summary(folder, plan, status, wall_s, runtime.facts(), coordinator.notes, error)

    write_inputs(folder, plan)
    summarise("interrupted")  # which is the truth if the process is killed
    for note in (*plan.notes, *runtime.facts()["notes"]):
        coordinator.note(note)
    watch.begin(plan.rounds, coordinator.standing.round)
    try:
        while not coordinator.finished:
            coordinator.step()
        write_models(folder, plan, coordinator.standing.weights, runtime.legacies())
    except KeyboardInterrupt:
        summarise("interrupted")
        raise
    except Exception as error:
        summarise("failed", str(error) if isinstance(error, RunError) else repr(error))
        raise
    summarise("finished")
