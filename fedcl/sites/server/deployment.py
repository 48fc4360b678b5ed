"""A run with real sites, from an empty folder or from where it stopped."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from fedcl.core.errors import InputError, RunError
from fedcl.data import Catalog, Roster
from fedcl.report.reporting import reported
from fedcl.results import RunFolder, Watcher
from fedcl.results.status import SITES
from fedcl.scenario import Scenario
from fedcl.scenario.comparison import as_begun, in_words
from fedcl.scenario.ownership import shared_changes
from fedcl.scenario.resolved import ResolvedScenario, resolve
from fedcl.server import checkpoint, forgetting, rollback
from fedcl.server.coverage import Coverage
from fedcl.server.extension import check_only_grows
from fedcl.server.loop import is_finished, reopen, run_to_end
from fedcl.server.state import CoordinatorState
from fedcl.sites.deployable import check_counted, check_deployable, hold_own_rows, is_about_rows
from fedcl.sites.protocol import JoinRequest
from fedcl.sites.server.admission import Admission
from fedcl.sites.server.delivery import await_recipients, hand_over
from fedcl.sites.server.discovery import Proposal, SchemaDiscovery
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.link import Link
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.periods import PeriodWatch
from fedcl.sites.server.reception import JoinPolicy
from fedcl.sites.server.rendezvous import (
    Timeouts,
    await_known_sites,
    await_new_sites,
    tell_why_not,
)
from fedcl.sites.server.requirements import Requirements
from fedcl.sites.server.router import NodeRouter
from fedcl.sites.server.runtime import RemoteRuntime
from fedcl.sites.server.setbacks import Agreement
from fedcl.sites.server.uploads import HEADROOM, largest_reply
from fedcl.sites.server.verdicts import (
    take_back_if_due,
)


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


@dataclass(frozen=True, kw_only=True)
class Opening:
    """A run whose sites have joined, and which has passed every check."""

    runtime: RemoteRuntime
    saved: tuple[checkpoint.Checkpoint, Path] | None
    away: frozenset[str] | None
    """The sites that did not describe their rows. None if no site was asked to."""


@contextmanager
def claim_folder(scenario: Scenario, out: Path, extend: bool) -> Iterator[RunFolder]:
    """Check that the scenario can be deployed, and hold its run folder."""
    check_deployable(scenario)
    begun = (out / SITES).is_file()
    if extend and not begun:
        raise InputError(f"{out} holds no deployed run to extend")
    if not begun:
        check_counted(scenario)
    with RunFolder(out).claim(resume=begun) as folder:
        yield folder


class Deployment:
    """The server's side of a run with real sites. It starts, resumes or extends the run, once.

    Making one does every check that needs no site. With `periods` it is one turn of a following
    server, which waits for a period however long that takes.
    """

    def __init__(
        self,
        requirements: Requirements,
        folder: RunFolder,
        device: torch.device,
        watch: Watcher,
        *,
        extend: bool = False,
        periods: PeriodWatch | None = None,
    ) -> None:
        self.scenario = requirements.scenario
        self.folder = folder
        self.device = device
        self.watch = watch
        self.periods = periods
        forgetting.carry_out(folder, watch.note)
        self.handover = take_back_if_due(Handover.read(folder.path), folder)
        rollback.check_whole(folder.path)
        loaded = checkpoint.load(folder.path, device, watch.note)
        self.handover.write(folder)  # only after `load`, which refuses the folder of a newer fedcl
        # The checkpoint is not kept: `reopen` reads it again, and a model should not be held twice.
        saved = loaded[0] if loaded else None
        extend = forgetting.extends(folder.path, saved, extend)
        if saved is None and extend:
            raise InputError(f"{folder.path} has no checkpoint to extend")
        if saved:
            self.scenario = as_begun(self.scenario, saved.scenario)
        self.requirements = Requirements(self.scenario, requirements.code)
        self.before = Participants(saved.catalog, saved.roster) if saved else None
        self._refusal: InputError | None = None
        try:
            self.stage = self._find_stage(saved, extend or periods is not None)
        except InputError as error:
            if not (extend or periods):
                raise
            self.stage = Stage.EXTENDED
            self._refusal = error  # The sites wait for this extension, and must hear of it.
        if self.stage is Stage.FINISHED and not periods:
            watch.note("This run is finished already.")
        self.monitor = Monitor(folder, watch.note)
        self.monitor.round = saved.state.round if saved else 0
        self._stored_settings = saved.scenario if saved else None
        self._remaining = forgetting.remaining(folder.path)
        first_sites = len(self._remaining) if self._remaining else self.scenario.clients.count
        self.sites = len(saved.roster.names) if saved else first_sites
        """How many sites the run has, or begins with."""
        sampled = min(self.sites, self.scenario.clients.sampling.size(self.sites))
        self.rules = self.scenario.round_rules(sampled, self.sites)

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
        if self._refusal:
            self._refuse(self._refusal, link, self.sites, timeouts)
            raise self._refusal
        asks_for_rows = self.stage is Stage.ASKING_FOR_ROWS
        is_watching = self.periods is not None and self.stage.needs_plan
        try:
            opening = self._open(link, timeouts)
        except InputError as error:
            self._refuse(error, link, 0, timeouts)
            # A following server outlasts whatever other rows may mend.
            if not (is_watching and (asks_for_rows or is_about_rows(error))):
                raise
        except RunError as error:
            if not is_watching:
                raise
            self.watch.note(f"The period does not open yet: {error}")
        else:
            self._play(opening, timeouts)

    def _open(self, link: Link, timeouts: Timeouts) -> Opening:
        link.limit_replies(HEADROOM)
        proposal = None
        if self.stage.needs_plan and hold_own_rows(self.scenario):
            proposal = self._discover(link, timeouts)
        agreement = proposal.agreement if proposal and self.stage.needs_plan else self._agreement
        barred = proposal.barred if proposal and self.stage.needs_plan else {}
        admission = Admission(self.requirements, self._greeting, agreement, barred)
        router = self._router(link, admission, timeouts)
        away = proposal.away if proposal else None
        if self.periods and proposal:
            # The sites have just answered. Those that read their files get the time that it takes,
            # and any other that is missing now can still join.
            there = {c for c, name in enumerate(admission.names) if str(name) not in proposal.away}
            presence = router.presence
            router.wait(
                lambda: there <= presence.present or not router.is_greeting, timeouts.wait_s
            )
            timeouts = replace(timeouts, wait_s=timeouts.timeout_s)
        now = self._meet_sites(router, admission, timeouts, away or frozenset())
        if self.stage is Stage.ASKING_FOR_ROWS:
            self._settle_stage(self.before is not None and now.catalog != self.before.catalog)

        resolved = resolve(self.scenario, now.catalog, now.roster, self.device, real=True)
        link.limit_replies(largest_reply(resolved))
        extends = self.stage is Stage.EXTENDED
        runtime = RemoteRuntime(resolved, router, admission, timeouts.timeout_s, extends)
        saved = reopen(self.folder.path, resolved, extends, self.watch.note)
        if extends and saved:
            Coverage(resolved, saved[0].state, router.presence.absent).check_plan()
        return Opening(runtime=runtime, saved=saved, away=away)

    def _play(self, opening: Opening, timeouts: Timeouts) -> None:
        runtime = opening.runtime
        resolved = runtime.resolved
        router = runtime.router
        saved = opening.saved
        if self.stage is Stage.FINISHED and saved:
            kept, files = saved
            runtime.restore(kept.clients, files)
            self._await_untold(router, opening.away, timeouts)
            state = kept.state
        else:
            if self.stage.needs_plan:
                self._record_plan(resolved)
            elif saved:
                self._await_return(router, resolved, saved[0].state.round, timeouts)
            state = self._train(runtime, saved)
            if self.periods:
                self.periods.note_trained()
        if not (self.periods and forgetting.is_pending(self.folder.path)):
            self._hand_over(runtime, state)
        router.publish()

    def _refuse(self, error: InputError, link: Link, sites: int, timeouts: Timeouts) -> None:
        reason = f"the run cannot go on: {error}"
        self.monitor.record("refused", "", f"The sites are told that {reason}")
        tell_why_not(link, reason, sites, timeouts)

    def _find_stage(self, saved: checkpoint.Checkpoint | None, extend: bool) -> Stage:
        if saved is None:
            return Stage.FINISHED if is_finished(self.folder.path) else Stage.NEW
        if self._differs(saved, extend):
            return Stage.EXTENDED
        if not saved.finished:
            return Stage.INTERRUPTED
        # The next period may start only from a model that the sites have judged.
        is_judged = not self.handover.awaits_verdicts(saved.state.round)
        if extend and is_judged and "agreement" in saved.catalog.record:
            return Stage.ASKING_FOR_ROWS
        return Stage.FINISHED if is_finished(self.folder.path) else Stage.INTERRUPTED

    def _differs(self, saved: checkpoint.Checkpoint, extend: bool) -> bool:
        found = shared_changes(saved.scenario, self.scenario)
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

    @property
    def _agreement(self) -> Agreement | None:
        """That of the run so far."""
        return self.before.catalog.record.get("agreement") if self.before else None

    @property
    def _greeting(self) -> JoinRequest:
        forgotten = forgetting.first_touched_serials(self.folder.path)
        return JoinRequest(run=self.handover.run, forgotten=forgotten)

    def _router(self, link: Link, policy: JoinPolicy, timeouts: Timeouts) -> NodeRouter:
        deadline_s = self.rules.deadline_s
        timeout_s = deadline_s if math.isfinite(deadline_s) else timeouts.timeout_s
        return NodeRouter(link, policy, timeout_s, self.monitor)

    def _discover(self, link: Link, timeouts: Timeouts) -> Proposal:
        """Ask the sites for their summaries. If those add nothing, the stage needs no new plan."""
        discovery = SchemaDiscovery(
            self.requirements,
            self._greeting,
            self.rules,
            earlier=self._agreement,
            stored_settings=self._stored_settings,
            setbacks=self.handover.setbacks,
        )
        router = self._router(link, discovery, timeouts)
        clients = self.scenario.clients
        asks_for_rows = self.stage is Stage.ASKING_FOR_ROWS
        if self.periods:
            proposal = self.periods.await_period(
                discovery,
                router,
                count=self.sites,
                untold=self._untold if asks_for_rows else (),
            )
            self.monitor.awaits_rows = False
        else:
            is_counted = "count" in clients.model_fields_set and self._remaining is None
            count = clients.count if is_counted else self.sites
            discovery.await_summaries(router, count, timeouts)
            proposal = discovery.propose(router)
            if proposal.agreement is None:
                raise InputError(" ".join(proposal.waiting), "data")
            for sentence in proposal.waiting:
                self.watch.note(sentence)
        if asks_for_rows:
            self._settle_stage(proposal.agreement is not discovery.earlier)
        return proposal

    @property
    def _untold(self) -> Collection[int]:
        """The clients that lack the run's models."""
        untold = self.handover.untold
        return [c for c in range(self.sites) if self.handover.rolled_back or c in untold]

    def _meet_sites(
        self, router: NodeRouter, admission: Admission, timeouts: Timeouts, away: Collection[str]
    ) -> Participants:
        """The run's data and clients: the checkpoint's, or those of the sites that join.

        The sites that are `away` have been waited for in vain already.
        """
        if self.before and not self.stage.needs_plan:
            catalog, roster = self.before
        else:
            excused = {client for client, name in enumerate(admission.names) if str(name) in away}
            catalog = await_new_sites(router, admission, self.rules, timeouts, excused)
            earlier = self.before.roster if self.before else None
            roster = admission.draw_roster(catalog, router.presence.present, earlier)
        admission.catalog = catalog
        admission.roster = roster
        return Participants(catalog, roster)

    def _settle_stage(self, has_grown: bool) -> None:
        """Leave `ASKING_FOR_ROWS`, now that the sites have told of their rows."""
        if has_grown:
            self.stage = Stage.EXTENDED
        elif not is_finished(self.folder.path):
            self.stage = Stage.INTERRUPTED
        else:
            self.stage = Stage.FINISHED
            if not self.periods:
                self.watch.note(
                    "This run is finished already, and the sites' files add nothing to it."
                )

    def _record_plan(self, now: ResolvedScenario) -> None:
        """Put on the record what a new or extended run has gained."""
        record = self.monitor.record
        if self.before:
            record("extended", "", f"The run is extended to {now.rounds} rounds.")
            for name in now.roster.names[len(self.before.roster.names) :]:
                record("arrived", name, f"Client {name} is new to the run.")
        had = (self._agreement or {}).get("changes", [])
        for change in now.catalog.record.get("agreement", {}).get("changes", [])[len(had) :]:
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
        judged_until = self.handover.judged_until
        if self.stage.needs_plan:
            judged_until = saved[0].state.round if saved else 0
        everyone = list(range(resolved.clients))
        self.handover = self.handover.write(
            self.folder, untold=everyone, rolled_back=False, judged_until=judged_until
        )
        with reported(self.folder, resolved, None, self.watch) as watch:
            return run_to_end(resolved, runtime, self.folder, watch, saved)

    def _await_untold(
        self, router: NodeRouter, away: Collection[str] | None, timeouts: Timeouts
    ) -> None:
        """Wait for the sites of a finished run that lack its models, or may not know of its end."""
        everyone = set(range(self.sites))
        seconds = timeouts.timeout_s if self.periods else timeouts.linger_s
        if self.handover.rolled_back:
            self.handover = self.handover.model_copy(
                update={"untold": sorted(everyone), "rolled_back": False}
            )
            seconds = timeouts.wait_s
        expected = everyone if hold_own_rows(self.scenario) else set(self._untold)
        if away is not None:  # The others are connected, and need only read their files.
            expected = {client for client in everyone if router.presence.name(client) not in away}
            seconds = timeouts.timeout_s
        await_recipients(router, expected, seconds)

    def _hand_over(self, runtime: RemoteRuntime, state: CoordinatorState) -> None:
        self.handover = hand_over(self.handover, runtime, state)
        if self.handover.untold:
            cure = "To hand them over, start this server again while they are trying to join."
            if self.periods:
                cure = "They get them when they return."
            label = runtime.router.presence.label(self.handover.untold)
            self.watch.note(f"The final models have not reached {label}. {cure}")
