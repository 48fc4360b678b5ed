"""Finds the clients, labels, columns and scaling of a run in which each site has its own file."""

import time
from typing import Any

from fedcl.core.errors import InputError, RunError
from fedcl.data.own import sites
from fedcl.scenario import Scenario, fingerprint
from fedcl.schedule.schedules import RoundRules
from fedcl.sites.protocol import DataSummary, JoinReply, JoinRequest, Packet
from fedcl.sites.same_scenario import check_same_scenario
from fedcl.sites.server.rendezvous import require_quorum, still_awaited, wait_with_reminders
from fedcl.sites.server.router import NodeRouter


class SchemaDiscovery:
    """A `JoinPolicy` that collects a summary of each site's data, before the run begins.

    `earlier` is the agreement of the run that is being extended, whose clients keep their numbers.
    """

    arrival = "has described its data"

    def __init__(self, scenario: Scenario, run: str, earlier: dict[str, Any] | None) -> None:
        self.scenario = scenario
        self.earlier = earlier
        common = sites.common_part(earlier) if earlier else None
        self.greeting = Packet(JoinRequest(run=run, wants="data_summary", agreement=common))
        self.names = [str(name) for name in earlier["clients"]] if earlier else []
        self._had = len(self.names)
        self._fingerprint = fingerprint(scenario)
        self._summaries: dict[int, dict[str, Any]] = {}

    def check(self, reply: JoinReply) -> None:
        """Raise ValueError unless the site has the run's scenario."""
        check_same_scenario(reply, self.scenario, self._fingerprint)

    def admit(self, reply: JoinReply) -> int:
        """Keep a site's summary and return its client number. Raises ValueError on a bad one."""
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

    def agree(self, router: NodeRouter, rules: RoundRules, wait_s: float) -> dict[str, Any]:
        """Wait for the sites' summaries, and combine them into the run's agreement.

        Every new site must come, since it could bring a label that has no output. Of the sites
        that the run has already, a quorum will do.
        """
        count = self.scenario.clients.count
        earlier = set(range(self._had))
        if count < self._had:
            raise InputError(
                f"is {count}, and the run has {self._had} clients. One that has left still counts: "
                "retire it with `fedcl retire`.",
                "clients.count",
            )

        def unknown() -> int:
            return max(0, count - self._had - len(router.presence.present - earlier))

        def missing() -> set[int]:
            return still_awaited(router, earlier, rules)

        def words() -> str:
            noun = "sites" if unknown() > 1 else "site"
            more = [f"{unknown()} more {noun}"] if unknown() else []
            return " and ".join([router.presence.label(missing()), *more] if missing() else more)

        until = time.monotonic() + wait_s
        wait_with_reminders(router, lambda: not words(), until, missing, words)
        if unknown():
            raise RunError(
                f"waited {wait_s:g} s for {words()}. New sites that hold their own files must all "
                "be there at the beginning. Start them, and then this server again."
            )
        if earlier:
            require_quorum(router, earlier | router.presence.present, rules, wait_s)
        new = sorted(router.presence.present - earlier)[: count - self._had]
        there = sorted(router.presence.present & earlier) + new
        summaries = {self.names[client]: self._summaries[client] for client in there}
        return sites.agree(self.scenario.data, summaries, self.earlier)
