"""Where each site holds only its own file: who the clients are, and what they agree on."""

import time
from typing import Any

from fedcl.core.errors import InputError, RunError
from fedcl.data.own import sites
from fedcl.runtimes.remote.admission import check_same_scenario
from fedcl.runtimes.remote.protocol import DataSummary, JoinReply, JoinRequest
from fedcl.runtimes.remote.rendezvous import wait_aloud
from fedcl.runtimes.remote.router import NodeRouter
from fedcl.scenario import Scenario, fingerprint


class SchemaDiscovery:
    """A gate that learns the clients' names from the sites. `earlier` is the agreement of the run
    that is being extended, whose clients keep their places."""

    arrival = "has described its data"

    def __init__(self, scenario: Scenario, run: str, earlier: dict[str, Any] | None) -> None:
        self.scenario, self.earlier = scenario, earlier
        self.greeting = JoinRequest(run=run, wants="summary", agreement=earlier)
        self.names = [str(name) for name in earlier["clients"]] if earlier else []
        self._had, self._fingerprint = len(self.names), fingerprint(scenario)
        self._summaries: dict[int, dict[str, Any]] = {}

    def admit(self, told: JoinReply) -> int:
        check_same_scenario(told, self.scenario, self._fingerprint)
        if not isinstance(told, DataSummary):
            raise ValueError("it did not describe its data")
        try:
            sites.check(told.summary)
        except InputError as error:
            raise ValueError(error.message) from None
        if list(told.summary["parts"]) != [told.client]:
            raise ValueError("its summary of its data speaks of other clients")
        if told.client not in self.names:
            self.names.append(told.client)
        client = self.names.index(told.client)
        self._summaries[client] = told.summary
        return client

    def take(self, router: NodeRouter, wait_s: float) -> dict[str, Any]:
        """A quorum will not do: a site that was left out could bring a label that has no output."""
        count = self.scenario.clients.count
        if count < self._had:
            raise InputError(f"is {count}, and the run has {self._had} clients", "clients.count")

        def missing() -> str:
            known = set(range(self._had)) - router.present
            new = count - self._had - sum(client >= self._had for client in router.present)
            more = [f"{new} more site{'s' * (new > 1)}"] if new > 0 else []
            return " and ".join([router.label(known), *more] if known else more)

        wait_aloud(router, lambda: not missing(), time.monotonic() + wait_s, missing)
        if missing():
            raise RunError(
                f"waited {wait_s:g} s for {missing()}. Sites that hold their own files must all be "
                "there at the beginning. Start them, and then this server again."
            )
        summaries = {self.names[c]: self._summaries[c] for c in sorted(router.present)[:count]}
        return sites.agree(self.scenario.data, summaries, self.earlier)
