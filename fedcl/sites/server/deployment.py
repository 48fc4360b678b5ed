"""A run with real sites, from an empty folder or from where it stopped."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file

from fedcl.core.errors import InputError
from fedcl.data import Catalog, Roster
from fedcl.report.reporting import reported
from fedcl.results import RunFolder, Watcher
from fedcl.results.status import SITES
from fedcl.scenario import Scenario
from fedcl.scenario.comparison import as_begun, changes, in_words
from fedcl.scenario.resolved import ResolvedScenario, resolve
from fedcl.server import checkpoint, rollback
from fedcl.server.extension import check_only_grows
from fedcl.server.loop import is_finished, reopen, run_to_end
from fedcl.server.state import CoordinatorState
from fedcl.sites.deployable import check_deployable, hold_own_rows
from fedcl.sites.server.admission import Admission
from fedcl.sites.server.discovery import SchemaDiscovery
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.link import Link
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.rendezvous import (
    Timeouts,
    await_known_sites,
    await_new_sites,
    wait_with_reminders,
)
from fedcl.sites.server.router import NodeRouter
from fedcl.sites.server.runtime import RemoteRuntime
from fedcl.sites.server.uploads import HEADROOM, largest_reply


class Stage(Enum):
    """Where a run stands when its server starts."""

    NEW = auto()
    """It has no checkpoint."""
    INTERRUPTED = auto()
    """It goes on from its checkpoint, under the same plan."""
    EXTENDED = auto()
    """It gains tasks, rounds or clients."""
    ASKING_FOR_ROWS = auto()
    """It is extended if the sites' own files have gained tasks, which only the sites can tell."""
    FINISHED = auto()
    """Nothing is left to train, though sites may still lack the final models."""

    @property
    def needs_plan(self) -> bool:
        """Whether the catalog and the roster must come from the sites, and not the checkpoint."""
        return self in (Stage.NEW, Stage.EXTENDED, Stage.ASKING_FOR_ROWS)


class Participants(NamedTuple):
    """The data and the clients of a run."""

    catalog: Catalog
    roster: Roster


class Deployment:
    """The server's side of a run with real sites. It starts, resumes or extends the run."""

    @classmethod
    @contextmanager
    def open(
        cls, scenario: Scenario, out: Path, device: torch.device, watch: Watcher, extend: bool
    ) -> Iterator[Self]:
        """Claim the run folder, and make every check that needs no site."""
        check_deployable(scenario)
        begun = (out / SITES).is_file()
        if extend and not begun:
            raise InputError(f"{out} holds no deployed run to extend")
        with RunFolder(out).claim(resume=begun) as folder:
            yield cls(scenario, folder, device, watch, extend)

    def __init__(
        self,
        scenario: Scenario,
        folder: RunFolder,
        device: torch.device,
        watch: Watcher,
        extend: bool,
    ) -> None:
        self.scenario = scenario
        self.folder = folder
        self.device = device
        self.watch = watch
        rollback.check_whole(folder.path)
        self.handover = Handover.read(folder)
        loaded = checkpoint.load(folder.path, device, watch.note)
        self.handover.write(folder)  # only after `load`, which refuses the folder of a newer fedcl
        # The checkpoint is not kept: `reopen` reads it again, and a model should not be held twice.
        saved = loaded[0] if loaded else None
        if saved is None and extend:
            raise InputError(f"{folder.path} has no checkpoint to extend")
        if saved:
            self.scenario = as_begun(scenario, saved.scenario)
        self.before = Participants(saved.catalog, saved.roster) if saved else None
        self.stage = self._find_stage(saved, extend)
        if self.stage is Stage.FINISHED:
            watch.note("This run is finished already.")
        self.monitor = Monitor(folder, watch.note)
        self.monitor.round = saved.state.round if saved else 0
        count = scenario.clients.count
        sampled = min(count, scenario.clients.sampling.size(count))
        self.rules = scenario.round_rules(sampled, count)

    @property
    def needs_sites(self) -> bool:
        """Whether there is anything left to train, to ask of the sites or to hand to them."""
        if self.stage is not Stage.FINISHED:
            return True
        # A site with its own file cannot know that the run was not extended, unless it is told.
        to_tell = self.handover.untold or self.handover.rolled_back or hold_own_rows(self.scenario)
        return bool(to_tell and self.before)

    def coordinate(self, link: Link, timeouts: Timeouts) -> None:
        """Wait for the sites, run the remaining rounds, and hand over the final models."""
        link.limit_replies(HEADROOM)
        router, admission, excused = self._open_router(link, timeouts)
        now = self._meet_sites(router, admission, timeouts, excused)
        stage = self._stage_with(now)

        resolved = resolve(self.scenario, now.catalog, now.roster, self.device, real=True)
        link.limit_replies(largest_reply(resolved))
        extends = stage is Stage.EXTENDED
        runtime = RemoteRuntime(resolved, router, admission, timeouts.timeout_s, extends)
        saved = reopen(self.folder.path, resolved, extends, self.watch.note)

        if stage is Stage.FINISHED and saved:
            kept, files = saved
            runtime.restore(kept.clients, files)
            self._await_untold(router, resolved.clients, timeouts)
            state = kept.state
        else:
            if extends and self.before:
                self._record_extension(self.before, resolved)
            elif saved:
                self._await_return(router, resolved, saved[0].state.round, timeouts)
            state = self._train(runtime, saved)

        self._hand_over(runtime, resolved.timeline.begun(state.client_table.clock).tolist())
        router.publish()

    def _find_stage(self, saved: checkpoint.Checkpoint | None, extend: bool) -> Stage:
        if saved is None:
            return Stage.FINISHED if is_finished(self.folder.path) else Stage.NEW
        if self._differs(saved, extend):
            return Stage.EXTENDED
        if not saved.finished:
            return Stage.INTERRUPTED
        if extend and "agreement" in saved.catalog.record:
            return Stage.ASKING_FOR_ROWS
        return Stage.FINISHED if is_finished(self.folder.path) else Stage.INTERRUPTED

    def _differs(self, saved: checkpoint.Checkpoint, extend: bool) -> bool:
        found = changes(saved.scenario, self.scenario)
        if self.scenario.evaluation.model is None:  # The run has filled it in, from its methods.
            found = [change for change in found if change.key != "evaluation.model"]
        if found and not extend:
            raise InputError(
                f"{self.folder.path} holds a run of another scenario: "
                f"{in_words(found, 'the run')}. Choose another folder, or add tasks, rounds or "
                "clients with --extend."
            )
        if found:
            check_only_grows(saved, found)
        return bool(found)

    def _open_router(
        self, link: Link, timeouts: Timeouts
    ) -> tuple[NodeRouter, Admission, set[int]]:
        """Also returns the clients that have been waited for in vain already."""
        deadline_s = self.rules.deadline_s
        timeout_s = deadline_s if math.isfinite(deadline_s) else timeouts.timeout_s
        agreement = self.before.catalog.record.get("agreement") if self.before else None
        away: set[str] = set()
        if self.stage.needs_plan and hold_own_rows(self.scenario):
            discovery = SchemaDiscovery(self.scenario, self.handover.run, agreement)
            first = NodeRouter(link, discovery, timeout_s, self.monitor)
            agreement = discovery.agree(first, self.rules, timeouts.wait_s)
            away = {
                name for c, name in enumerate(discovery.names) if c not in first.presence.present
            }
        admission = Admission(self.scenario, self.handover.run, agreement)
        router = NodeRouter(link, admission, timeout_s, self.monitor)
        return router, admission, {c for c, name in enumerate(admission.names) if str(name) in away}

    def _meet_sites(
        self, router: NodeRouter, admission: Admission, timeouts: Timeouts, excused: set[int]
    ) -> Participants:
        """The run's data and clients: the checkpoint's, or those of the sites that join."""
        if self.before and not self.stage.needs_plan:
            catalog, roster = self.before
        else:
            catalog = await_new_sites(router, admission, self.rules, timeouts, excused)
            earlier = self.before.roster if self.before else None
            roster = admission.draw_roster(catalog, router.presence.present, earlier)
        admission.catalog = catalog
        admission.roster = roster
        return Participants(catalog, roster)

    def _stage_with(self, now: Participants) -> Stage:
        """The stage once the sites have told of their rows. It is never `ASKING_FOR_ROWS`."""
        if self.stage is not Stage.ASKING_FOR_ROWS:
            return self.stage
        if self.before and now.catalog != self.before.catalog:
            return Stage.EXTENDED
        if not is_finished(self.folder.path):
            return Stage.INTERRUPTED
        self.watch.note("This run is finished already, and the sites' files add nothing to it.")
        return Stage.FINISHED

    def _record_extension(self, before: Participants, now: ResolvedScenario) -> None:
        record = self.monitor.record
        record("extended", "", f"The run is extended to {now.rounds} rounds.")
        for name in now.roster.names[len(before.roster.names) :]:
            record("arrived", name, f"Client {name} is new to the run.")
        had, has = (
            catalog.record.get("agreement", {}).get("changes", [])
            for catalog in (before.catalog, now.catalog)
        )
        for change in has[len(had) :]:
            record("data_changed", "", change)

    def _await_return(
        self, router: NodeRouter, resolved: ResolvedScenario, done: int, timeouts: Timeouts
    ) -> None:
        """Wait for the sites that still take part after so many rounds."""
        self.monitor.record("resumed", "", f"The server goes on after round {done}.")
        staying = np.flatnonzero(resolved.last_round > done).tolist()
        await_known_sites(router, set(staying), self.rules, timeouts)

    def _train(
        self, runtime: RemoteRuntime, saved: tuple[checkpoint.Checkpoint, Path] | None
    ) -> CoordinatorState:
        resolved = runtime.resolved
        self._owe_models(range(resolved.clients))
        with reported(self.folder, resolved, None, self.watch) as watch:
            return run_to_end(resolved, runtime, self.folder, watch, saved)

    def _await_untold(self, router: NodeRouter, clients: int, timeouts: Timeouts) -> None:
        """Wait for the sites of a finished run that lack its models, or may not know of its end."""
        everyone = set(range(clients))
        seconds = timeouts.linger_s
        if self.handover.rolled_back:
            self.handover = Handover(run=self.handover.run, untold=sorted(everyone))
            seconds = timeouts.wait_s
        if self.stage is Stage.ASKING_FOR_ROWS:  # They have been waited for already.
            seconds = 0
        expected = everyone if hold_own_rows(self.scenario) else set(self.handover.untold)

        def missing() -> set[int]:
            return (
                expected
                - router.presence.present
                - router.presence.retired
                - router.presence.stopped
            )

        wait_with_reminders(router, lambda: not missing(), time.monotonic() + seconds, missing)
        for client in everyone - router.presence.present:
            router.give_up(client)

    def _hand_over(self, runtime: RemoteRuntime, begun: list[int]) -> None:
        """Send the final models. No site may leave earlier, since a crash could set the run
        back."""
        resolved = runtime.resolved
        presence = runtime.router.presence
        file = self.folder.path / "model.safetensors"
        model = load_file(file) if resolved.capabilities.has_global else {}
        weights = {name: model[name] for name in resolved.shared if name in model}
        untold = set(self.handover.untold)
        told = runtime.shut_down(sorted(untold | presence.present), weights, begun)
        self._owe_models(untold - set(told) - presence.retired)
        if self.handover.untold:
            self.watch.note(
                f"The final models have not reached {presence.label(self.handover.untold)}. "
                "To hand them over, start this server again while they are trying to join."
            )

    def _owe_models(self, clients: Iterable[int]) -> None:
        self.handover = Handover(run=self.handover.run, untold=sorted(clients))
        self.handover.write(self.folder)
