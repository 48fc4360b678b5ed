"""The loop of `fedcl run` and `fedcl serve`: it plays a run to its end, and handles Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcl.core.errors import InputError, RunError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.results import RunFolder, Watcher, load_run
from fedcl.results.trackers import tracked
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server import checkpoint, rollback
from fedcl.server.budget import open_budget
from fedcl.server.coverage import TaskUntrained
from fedcl.server.extension import continued
from fedcl.server.run import Run
from fedcl.server.runtime import RoundAbandoned, RoundInterrupted, Runtime, Sites
from fedcl.server.state import CoordinatorState


def is_finished(run: Path) -> bool:
    """Whether the folder holds a run that has ended as it should."""
    return (run / "summary.json").is_file() and load_run(run).summary["status"] == "finished"


def reopen(
    run: Path, resolved: ResolvedScenario, extend: bool, note: Callable[[str], None]
) -> tuple[checkpoint.Checkpoint, Path] | None:
    """The checkpoint from which this run goes on in this folder. None if it must start over."""
    rollback.check_whole(run)
    saved = checkpoint.load(run, resolved.layout.device, note)
    if saved is None and extend:
        raise InputError(f"{run} has no checkpoint to extend. It ran with checkpoint.every: never.")
    if saved is None:
        return None
    fitted = continued(saved[0], resolved, extend)
    if saved[0].finished and not fitted.finished:
        if budget := open_budget(resolved, run, note):
            budget.check_room(fitted.state.client_table.clock)
        rollback.keep(run, saved[1], saved[0].state.round)
    had = saved[0].roster.sizes
    has = resolved.roster.sizes[: len(had), : had.shape[1]]
    dealt = not resolved.scenario.clients.partition.by_column
    if dealt and ((has != had) & (had > 0) & (has > 0)).any():
        note("The rows are dealt again, so the earlier clients hold other rows from now on.")
    return fitted, saved[1]


def run_to_end(
    resolved: ResolvedScenario,
    runtime: Runtime,
    folder: RunFolder,
    watch: Watcher,
    saved: tuple[checkpoint.Checkpoint, Path] | None = None,
) -> CoordinatorState:
    """Run to the end in a folder that the caller has claimed, from the start or from `saved`."""
    with tracked(watch, resolved.filled, folder.path) as watch:
        run = Run(resolved, runtime, folder, watch, saved)
        try:
            with explaining_out_of_memory():
                _play(run, watch)
        except KeyboardInterrupt:
            run.summarise("interrupted")
            raise
        except Exception as error:
            try:
                run.summarise("failed", str(error) if isinstance(error, RunError) else repr(error))
            finally:  # a full disk must not hide the first error behind a second
                raise error
        for note in run.summarise("finished"):
            watch.note(note)
    return run.coordinator.state


def _play(run: Run, watch: Watcher) -> None:
    coordinator = run.coordinator
    sites = run.runtime.sites
    run.begin()
    with _deferred_stop(watch.note, run.runtime.queue.hurry) as stop:
        run.save_if_kept()
        watch.begin(run.resolved.rounds, coordinator.state.round)
        while not coordinator.finished:
            try:
                if sites:
                    _step_with_sites(run, sites)
                else:
                    coordinator.step()
            except TaskUntrained:
                run.save()  # so that a resumed run does not play the merged rounds again
                raise
            if stop.is_set() and not coordinator.finished:
                run.save()
                raise KeyboardInterrupt
            run.save_if_due()
    run.write_models()


def _step_with_sites(run: Run, sites: Sites) -> None:
    """Play one round. If it cannot be finished, take it back whole, and play it again."""
    coordinator = run.coordinator
    while True:
        run.mark_round(sites)
        try:
            with suppress(RoundAbandoned):
                if sites.has_quorum():
                    coordinator.step()
                    return sites.close_round(coordinator.state)
        except RoundInterrupted:
            run.take_back_round(sites)
            run.save()
            raise
        run.take_back_round(sites)
        if not sites.has_quorum():
            run.save()
            sites.await_quorum()
        run.runtime.queue.send(coordinator.state.in_flight)


@contextmanager
def _deferred_stop(
    note: Callable[[str], None], hurry: Callable[[], None]
) -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM waits for the end of the round; the second does not."""
    stop = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield stop
        return

    def on_signal(*_: object) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()
        hurry()
        with suppress(RuntimeError):  # the signal may have come in the middle of a print
            note("Stopping with a checkpoint after this round. Press Ctrl-C again to stop at once.")

    before = {
        number: signal.signal(number, on_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
