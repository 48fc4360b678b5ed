"""A run with real sites, from an empty folder or from where it stopped."""

import json
import math
import secrets
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import load_file

from fedcl.core.errors import InputError
from fedcl.results import RunFolder, Watcher
from fedcl.runtimes.remote.admission import Admission, check_deployable, differences, hold_own_rows
from fedcl.runtimes.remote.discovery import SchemaDiscovery
from fedcl.runtimes.remote.rendezvous import Timeouts, await_known_sites, await_new_sites
from fedcl.runtimes.remote.router import NodeRouter, Transport
from fedcl.runtimes.remote.runtime import RemoteRuntime
from fedcl.runtimes.reporting import reported
from fedcl.scenario import Scenario, portable
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server import checkpoint
from fedcl.server.extension import check_only_grows
from fedcl.server.loop import is_finished, reopen, run_to_end

SITES = "sites.json"
"""Marks a run folder as a deployment's. It holds the run's id, and the sites still to be told
that the run is finished."""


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
        self.run, self.untold = self._read_sites()
        self.saved = checkpoint.load(folder.path, device, watch.note)
        self._write_sites()  # only after `load`, which refuses the folder of a newer fedcl
        if self.saved is None and extend:
            raise InputError(f"{folder.path} has no checkpoint to extend")
        self.grows = self.saved is not None and self._differs(self.saved[0], extend)
        whole = self.saved is None or self.saved[0].finished
        self.finished = is_finished(folder.path) and whole and not self.grows
        self.agreement = self.saved[0].catalog.record.get("agreement") if self.saved else None
        self.may_have_new_rows = extend and whole and self.agreement is not None
        """Whether the sites' own files may have gained tasks, which only the sites can tell."""
        if self.finished and not self.may_have_new_rows:
            watch.note("This run is finished already.")
        count = scenario.clients.count
        sampled = min(count, scenario.clients.sampling.size(count))
        self.rules = scenario.schedule.rules(sampled, count)

    @property
    def needs_sites(self) -> bool:
        """Whether there is anything left to train, to ask of the sites or to hand to them."""
        return not self.finished or self.may_have_new_rows or bool(self.untold and self.saved)

    def coordinate(self, transport: Transport, timeouts: Timeouts) -> None:
        """Wait for the sites, run the remaining rounds, and hand over the final models."""
        out, note = self.folder.path, self.watch.note
        before = self.saved[0].catalog if self.saved else None
        fresh = before is None or self.grows or self.may_have_new_rows
        router, admission = self._open_router(transport, timeouts, fresh)
        if self.saved is None or fresh:
            catalog, roster = await_new_sites(router, admission, self.rules.quorum, timeouts)
        else:
            catalog = admission.catalog = self.saved[0].catalog
            roster = admission.roster = self.saved[0].roster
        if self.may_have_new_rows and catalog != before:
            self.grows, self.finished = True, False
        elif self.may_have_new_rows and self.finished:
            note("This run is finished already, and the sites' files add nothing to it.")
        self.saved = None  # `reopen` reads it again, and a model should not be held twice
        resolved = ResolvedScenario(self.scenario, catalog, roster, self.device)
        runtime = RemoteRuntime(resolved, router, timeouts.timeout_s)
        saved = reopen(out, resolved, self.grows, note)
        if self.finished and saved:
            state = saved[0].state
            runtime.restore(saved[0].clients, saved[1])
            router.wait(lambda: router.present >= set(self.untold), timeouts.linger_s)
            for client in set(self.untold) - router.present:
                router.give_up(client)
        else:
            if not fresh:
                await_known_sites(router, self.rules.quorum, timeouts)
            self.untold = list(range(resolved.clients))
            self._write_sites()
            with reported(self.folder, resolved, None, self.watch):
                state = run_to_end(resolved, runtime, self.folder, self.watch, saved)
        self._shut_down(runtime, resolved.timeline.begun(state.client_table.clock).tolist())

    def _open_router(
        self, transport: Transport, timeouts: Timeouts, fresh: bool
    ) -> tuple[NodeRouter, Admission]:
        deadline_s, note = self.rules.deadline_s, self.watch.note
        timeout_s = deadline_s if math.isfinite(deadline_s) else timeouts.timeout_s
        agreement, spent = self.agreement, Counter[str]()
        if fresh and hold_own_rows(self.scenario):
            discovery = SchemaDiscovery(self.scenario, self.run, agreement)
            first = NodeRouter(transport, discovery, timeout_s, note)
            agreement, spent = discovery.agree(first, timeouts.wait_s), first.wire
        admission = Admission(self.scenario, self.run, agreement)
        router = NodeRouter(transport, admission, timeout_s, note)
        router.wire.update(spent)
        return router, admission

    def _shut_down(self, runtime: RemoteRuntime, begun: list[int]) -> None:
        """Send the final models. No site may leave earlier, since a crash could set the run
        back."""
        resolved, file = runtime.resolved, self.folder.path / "model.safetensors"
        model = load_file(file) if resolved.capabilities.has_global else {}
        weights = {name: model[name] for name in resolved.shared if name in model}
        told = runtime.shut_down(sorted({*self.untold, *runtime.router.present}), weights, begun)
        self.untold = sorted(set(self.untold) - set(told))
        self._write_sites()
        if self.untold:
            self.watch.note(
                f"The final models have not reached {runtime.router.label(self.untold)}. To hand "
                "them over, start this server again while they are trying to join."
            )

    def _differs(self, saved: checkpoint.Checkpoint, extend: bool) -> bool:
        asked = portable(self.scenario)
        scored = asked["evaluation"]["model"] or saved.scenario["evaluation"]["model"]
        asked["evaluation"]["model"] = scored
        found = differences(asked, saved.scenario, "the run")
        if found and not extend:
            raise InputError(
                f"{self.folder.path} holds a run of another scenario: {found}. Choose another "
                "folder, or add tasks, rounds or clients with --extend."
            )
        if found:
            check_only_grows(saved, asked)
        return bool(found)

    def _read_sites(self) -> tuple[str, list[int]]:
        path = self.folder.path / SITES
        if not path.exists():
            return secrets.token_hex(8), []
        try:
            sites = json.loads(path.read_bytes())
            return str(sites["run"]), [int(client) for client in sites["untold"]]
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def _write_sites(self) -> None:
        self.folder.write_json(SITES, {"run": self.run, "untold": self.untold})
