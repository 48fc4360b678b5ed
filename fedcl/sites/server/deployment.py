"""A run with real sites, from an empty folder or from where it stopped."""

import json
import math
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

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
from fedcl.sites.deployable import check_deployable, hold_own_rows
from fedcl.sites.server.admission import Admission
from fedcl.sites.server.discovery import SchemaDiscovery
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
        self.scenario, self.folder, self.device, self.watch = scenario, folder, device, watch
        rollback.check_whole(folder.path)
        self.run, self.untold, self.rolled_back = self._read_sites()
        self.saved = checkpoint.load(folder.path, device, watch.note)
        self._write_sites()  # only after `load`, which refuses the folder of a newer fedcl
        if self.saved is None and extend:
            raise InputError(f"{folder.path} has no checkpoint to extend")
        if self.saved:
            self.scenario = as_begun(scenario, self.saved[0].scenario)
        self.grows = self.saved is not None and self._differs(self.saved[0], extend)
        whole = self.saved is None or self.saved[0].finished
        self.finished = is_finished(folder.path) and whole and not self.grows
        self.agreement = self.saved[0].catalog.record.get("agreement") if self.saved else None
        self.may_have_new_rows = extend and whole and self.agreement is not None
        """Whether the sites' own files may have gained tasks, which only the sites can tell."""
        if self.finished and not self.may_have_new_rows:
            watch.note("This run is finished already.")
        self.monitor = Monitor(folder, watch.note)
        self.monitor.round = self.saved[0].state.round if self.saved else 0
        count = scenario.clients.count
        sampled = min(count, scenario.clients.sampling.size(count))
        self.rules = scenario.round_rules(sampled, count)

    @property
    def needs_sites(self) -> bool:
        """Whether there is anything left to train, to ask of the sites or to hand to them."""
        # A site with its own file cannot know that the run was not extended, unless it is told.
        to_tell = self.untold or self.rolled_back or hold_own_rows(self.scenario)
        return not self.finished or self.may_have_new_rows or bool(to_tell and self.saved)

    def coordinate(self, link: Link, timeouts: Timeouts) -> None:
        """Wait for the sites, run the remaining rounds, and hand over the final models."""
        out, note = self.folder.path, self.watch.note
        before = (self.saved[0].catalog, self.saved[0].roster) if self.saved else None
        fresh = before is None or self.grows or self.may_have_new_rows
        link.limit_replies(HEADROOM)
        router, admission, excused = self._open_router(link, timeouts, fresh)
        if before is None or fresh:
            catalog = await_new_sites(router, admission, self.rules, timeouts, excused)
            roster = admission.draw_roster(
                catalog, router.presence.present, before[1] if before else None
            )
        else:
            catalog, roster = before
        admission.catalog, admission.roster = catalog, roster
        if self.may_have_new_rows and before and catalog != before[0]:
            self.grows, self.finished = True, False
        elif self.may_have_new_rows and self.finished:
            note("This run is finished already, and the sites' files add nothing to it.")
        self.saved = None  # `reopen` reads it again, and a model should not be held twice
        resolved = resolve(self.scenario, catalog, roster, self.device, real=True)
        link.limit_replies(largest_reply(resolved))
        runtime = RemoteRuntime(resolved, router, admission, timeouts.timeout_s, self.grows)
        saved = reopen(out, resolved, self.grows, note)
        if self.finished and saved:
            state = saved[0].state
            runtime.restore(saved[0].clients, saved[1])
            self._await_untold(router, resolved.clients, timeouts, waited=fresh)
        else:
            if before and self.grows:
                self._record_extension(*before, resolved)
            elif saved:
                done = saved[0].state.round
                self.monitor.record("resumed", "", f"The server goes on after round {done}.")
                staying = np.flatnonzero(resolved.last_round > done).tolist()
                await_known_sites(router, set(staying), self.rules, timeouts)
            self.untold, self.rolled_back = list(range(resolved.clients)), False
            self._write_sites()
            with reported(self.folder, resolved, None, self.watch) as watch:
                state = run_to_end(resolved, runtime, self.folder, watch, saved)
        self._shut_down(runtime, resolved.timeline.begun(state.client_table.clock).tolist())
        router.publish()

    def _open_router(
        self, link: Link, timeouts: Timeouts, fresh: bool
    ) -> tuple[NodeRouter, Admission, set[int]]:
        """Also returns the clients that have been waited for in vain already."""
        deadline_s = self.rules.deadline_s
        timeout_s = deadline_s if math.isfinite(deadline_s) else timeouts.timeout_s
        agreement = self.agreement
        away: set[str] = set()
        if fresh and hold_own_rows(self.scenario):
            discovery = SchemaDiscovery(self.scenario, self.run, agreement)
            first = NodeRouter(link, discovery, timeout_s, self.monitor)
            agreement = discovery.agree(first, self.rules, timeouts.wait_s)
            away = {
                name for c, name in enumerate(discovery.names) if c not in first.presence.present
            }
        admission = Admission(self.scenario, self.run, agreement)
        router = NodeRouter(link, admission, timeout_s, self.monitor)
        return router, admission, {c for c, name in enumerate(admission.names) if str(name) in away}

    def _record_extension(self, catalog: Catalog, roster: Roster, now: ResolvedScenario) -> None:
        record = self.monitor.record
        record("extended", "", f"The run is extended to {now.rounds} rounds.")
        for name in now.roster.names[len(roster.names) :]:
            record("arrived", name, f"Client {name} is new to the run.")
        had, has = (
            c.record.get("agreement", {}).get("changes", []) for c in (catalog, now.catalog)
        )
        for change in has[len(had) :]:
            record("data_changed", "", change)

    def _await_untold(
        self, router: NodeRouter, clients: int, timeouts: Timeouts, waited: bool
    ) -> None:
        """Wait for the sites of a finished run that lack its models, or may not know of its end."""
        everyone = set(range(clients))
        if self.rolled_back:
            self.untold = sorted(everyone)
        expected = everyone if hold_own_rows(self.scenario) else set(self.untold)

        def missing() -> set[int]:
            return (
                expected
                - router.presence.present
                - router.presence.retired
                - router.presence.stopped
            )

        seconds = 0 if waited else timeouts.wait_s if self.rolled_back else timeouts.linger_s
        wait_with_reminders(router, lambda: not missing(), time.monotonic() + seconds, missing)
        self.rolled_back = False
        for client in everyone - router.presence.present:
            router.give_up(client)

    def _shut_down(self, runtime: RemoteRuntime, begun: list[int]) -> None:
        """Send the final models. No site may leave earlier, since a crash could set the run
        back."""
        resolved, file = runtime.resolved, self.folder.path / "model.safetensors"
        model = load_file(file) if resolved.capabilities.has_global else {}
        weights = {name: model[name] for name in resolved.shared if name in model}
        told = runtime.shut_down(
            sorted({*self.untold, *runtime.router.presence.present}), weights, begun
        )
        self.untold = sorted(set(self.untold) - set(told) - runtime.router.presence.retired)
        self._write_sites()
        if self.untold:
            label = runtime.router.presence.label(self.untold)
            self.watch.note(
                f"The final models have not reached {label}. To hand "
                "them over, start this server again while they are trying to join."
            )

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

    def _read_sites(self) -> tuple[str, list[int], bool]:
        path = self.folder.path / SITES
        if not path.exists():
            return secrets.token_hex(8), [], False
        try:
            sites = json.loads(path.read_bytes())
            untold = [int(client) for client in sites["untold"]]
            return str(sites["run"]), untold, bool(sites.get("rolled_back"))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def _write_sites(self) -> None:
        self.folder.write_json(
            SITES, {"run": self.run, "untold": self.untold, "rolled_back": self.rolled_back}
        )
