"""The loop around the rounds: it writes the checkpoints and the summary, and handles Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedcl.core.errors import InputError, RunError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.results import RunFolder, Watcher, load_run
from fedcl.results.trackers import tracked
from fedcl.scenario import portable
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server import checkpoint, rollback
from fedcl.server.budget import open_budget
from fedcl.server.coordinator import Coordinator
from fedcl.server.coverage import TaskUntrained
from fedcl.server.extension import continued
from fedcl.server.outputs import Status, unsent_parts, write_inputs, write_models, write_summary
from fedcl.server.runtime import RoundAbandoned, RoundInterrupted, Runtime
from fedcl.server.state import CoordinatorState

SOONEST_S = 10.0
WORK_PER_SAVE = 25
"""The timer waits this many times as long as the last checkpoint took."""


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
        if budget := open_budget(resolved, run):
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
        run = _Run(resolved, runtime, folder, watch, saved)
        try:
            with explaining_out_of_memory():
                run.play()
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


class _Run:
    """One start of a run, from its folder's first file or from a checkpoint."""

    def __init__(
        self,
        resolved: ResolvedScenario,
        runtime: Runtime,
        folder: RunFolder,
        watch: Watcher,
        saved: tuple[checkpoint.Checkpoint, Path] | None,
    ) -> None:
        self.resolved, self.runtime, self.folder, self.watch = resolved, runtime, folder, watch
        self.every = resolved.scenario.checkpoint.every
        if resolved.privacy and runtime.sites:
            # A longer replay could take another course, whose uploads would be paid for anew.
            self.every = 1
        self.trace = resolved.scenario.clients.availability.digest()
        # Whatever `every` says, a folder that has checkpoints has one of the run's end.
        self.keeps = self.every != "never" or saved is not None
        self.started = time.perf_counter()
        self.next_save = self.started + SOONEST_S
        self.budget = open_budget(resolved, folder.path)
        if saved is None:
            folder.clear_tables()
            self.coordinator = Coordinator(resolved, runtime, folder, watch, None, self.budget)
        else:
            kept, files = saved
            folder.rewind(kept.marks)
            checkpoint.set_aside_newer(files)
            runtime.restore(kept.clients, files)
            self.coordinator = Coordinator(
                resolved, runtime, folder, watch, kept.state, self.budget
            )
            self.coordinator.notes = dict.fromkeys(kept.notes)
            self.started -= kept.wall_s

    def play(self) -> None:
        resolved, coordinator = self.resolved, self.coordinator
        # First, so that an extension's scenario never stands beside a summary that says finished.
        self.summarise("provisional")
        write_inputs(self.folder, resolved)
        for note in (*resolved.notes, *self.runtime.facts()["notes"]):
            coordinator.note(note)
        with _deferred_stop(self.watch.note, self.runtime.queue.hurry) as stop:
            if self.keeps:
                self.save()
            self.watch.begin(resolved.rounds, coordinator.state.round)
            while not coordinator.finished:
                try:
                    self._step()
                except TaskUntrained:
                    self.save()  # so that a resumed run does not play the merged rounds again
                    raise
                if stop.is_set() and not coordinator.finished:
                    self.save()
                    raise KeyboardInterrupt
                if self._due():
                    self.save()
        write_models(self.folder, resolved, coordinator.state.weights, coordinator.final_models())
        for note in unsent_parts(self.folder, resolved):
            coordinator.note(note)

    def _step(self) -> None:
        """Play one round. With real sites, one that cannot be finished is taken back whole."""
        coordinator, sites = self.coordinator, self.runtime.sites
        if sites is None:
            return coordinator.step()
        while True:
            sites.open_round(coordinator.state)
            if self.budget:
                self.budget.open_round(coordinator.state.weights, sites.fresh_starts())
            before, lengths = coordinator.state.copy(), self.folder.lengths()
            try:
                if sites.has_quorum():
                    coordinator.step()
                    return sites.close_round(coordinator.state)
            except (RoundAbandoned, RoundInterrupted) as reason:
                coordinator.state = before
                self.folder.rewind(lengths)
                if isinstance(reason, RoundInterrupted):
                    sites.undo_round()
                    self.save()
                    raise
            sites.undo_round()
            if not sites.has_quorum():
                self.save()
                sites.await_quorum()
            self.runtime.queue.send(coordinator.state.in_flight)

    def _due(self) -> bool:
        if self.coordinator.finished:
            return self.keeps
        if self.every == "never":
            return False
        if self.every == "auto":
            return time.perf_counter() >= self.next_save
        return self.coordinator.state.round % self.every == 0

    def save(self) -> None:
        began, resolved, coordinator = time.perf_counter(), self.resolved, self.coordinator
        clients, files = self.runtime.snapshot()
        kept = checkpoint.Checkpoint(
            portable(resolved.filled), resolved.catalog, resolved.roster, resolved.timeline.ends,
            self.trace, coordinator.finished, coordinator.state, clients, self.folder.marks(),
            began - self.started, list(coordinator.notes),
            {"device": resolved.layout.device.type} | self.runtime.facts(),
        )  # fmt: skip
        checkpoint.save(self.folder.path, kept, files)
        ended = time.perf_counter()
        self.next_save = ended + max(SOONEST_S, WORK_PER_SAVE * (ended - began))

    def summarise(self, status: Status, error: str | None = None) -> list[str]:
        """Write the summary, and return its own notes. No checkpoint keeps those."""
        wall_s, notes = time.perf_counter() - self.started, self.coordinator.notes
        facts, classified = self.runtime.facts(), self.coordinator.state.classified
        if self.runtime.sites:
            facts["sites"] = self.runtime.sites.record()
        if self.budget:
            facts["privacy"] = self.budget.summary()
        return write_summary(
            self.folder, self.resolved, status, wall_s, facts, notes, classified, error
        )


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
