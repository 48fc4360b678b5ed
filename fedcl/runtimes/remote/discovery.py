"""Finds the clients, labels, columns and scaling of a run in which each site has its own file."""

import time
from typing import Any

from fedcl.core.errors import InputError, RunError
from fedcl.data.own import sites
from fedcl.runtimes.remote.admission import check_same_scenario
from fedcl.runtimes.remote.protocol import DataSummary, JoinReply, JoinRequest
from fedcl.runtimes.remote.rendezvous import wait_with_reminders
from fedcl.runtimes.remote.router import NodeRouter
from fedcl.scenario import Scenario, fingerprint


class SchemaDiscovery:
    """A `JoinPolicy` that collects a summary of each site's data, before the run begins.

    `earlier` is the agreement of the run that is being extended, whose clients keep their numbers.
    """

    arrival = "has described its data"

    def __init__(self, scenario: Scenario, run: str, earlier: dict[str, Any] | None) -> None:
        self.scenario, self.earlier = scenario, earlier
        self.join_request = JoinRequest(run=run, wants="data_summary", agreement=earlier)
        self.names = [str(name) for name in earlier["clients"]] if earlier else []
        self._had, self._fingerprint = len(self.names), fingerprint(scenario)
        self._summaries: dict[int, dict[str, Any]] = {}

    def admit(self, reply: JoinReply) -> int:
        """Keep a site's summary and return its client number. Raises ValueError on a bad one."""
        check_same_scenario(reply, self.scenario, self._fingerprint)
        if not isinstance(reply, DataSummary):
            raise ValueError("it did not describe its data")
        try:
            sites.check(reply.summary)
        except InputError as error:
            raise ValueError(error.message) from None
        if list(reply.summary["parts"]) != [reply.client]:
            raise ValueError("its summary of its data speaks of other clients")
        if reply.client not in self.names:
            self.names.append(reply.client)
        client = self.names.index(reply.client)
        self._summaries[client] = reply.summary
        return client

    def agree(self, router: NodeRouter, wait_s: float) -> dict[str, Any]:
        """Wait for every site's summary, and combine them into the run's agreement.

        A quorum is not enough: a site that was left out could bring a label that has no output.
        """
        count = self.scenario.clients.count
        if count < self._had:
            raise InputError(f"is {count}, and the run has {self._had} clients", "clients.count")

        def missing() -> str:
            known = set(range(self._had)) - router.present
            new = count - self._had - sum(client >= self._had for client in router.present)
            more = [f"{new} more site{'s' * (new > 1)}"] if new > 0 else []
            return " and ".join([router.label(known), *more] if known else more)

        wait_with_reminders(router, lambda: not missing(), time.monotonic() + wait_s, missing)
        if missing():
            raise RunError(
                f"waited {wait_s:g} s for {missing()}. Sites that hold their own files must all be "
                "there at the beginning. Start them, and then this server again."
            )
        summaries = {self.names[c]: self._summaries[c] for c in sorted(router.present)[:count]}
        return sites.agree(self.scenario.data, summaries, self.earlier)
