"""Finds the clients, labels, columns and scaling of a run in which each site has its own file."""

import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from fedcl.core.errors import InputError, RunError
from fedcl.data.own import sites
from fedcl.scenario.ownership import shared_fingerprint
from fedcl.schedule.schedules import RoundRules
from fedcl.server import forgetting
from fedcl.sites.periods import agree
from fedcl.sites.protocol import DataSummary, JoinReply, JoinRequest, Packet
from fedcl.sites.server.rendezvous import (
    Timeouts,
    quorum_of,
    require_quorum,
    still_awaited,
    wait_with_reminders,
)
from fedcl.sites.server.requirements import Requirements
from fedcl.sites.server.router import NodeRouter
from fedcl.sites.server.setbacks import Agreement, Setback, is_repeat, rows_to_set_aside


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """What the run's agreement would be if the sites that are there went on now."""

    agreement: Agreement | None
    """The run's own if nothing is gained. None while not even a first period is ready."""
    periods: tuple[str, ...] = ()
    """The tasks that it adds."""
    waiting: tuple[str, ...] = ()
    """Sentences for the log that say which rows wait, and why."""
    away: frozenset[str] = frozenset()
    """The sites that have had no say in it."""
    barred: dict[str, str] = field(default_factory=dict)
    """By site, why its summary does not fit the others'."""


class SchemaDiscovery:
    """A `JoinPolicy` that collects a summary of each site's data, before a period begins.

    `earlier` is the agreement of the run that is being extended, whose clients keep their numbers.
    """

    arrival = "has described its data"

    def __init__(
        self,
        requirements: Requirements,
        greeting: JoinRequest,
        rules: RoundRules,
        *,
        earlier: Agreement | None,
        stored_settings: Mapping[str, Any] | None,
        setbacks: Sequence[Setback],
    ) -> None:
        self.scenario = requirements.scenario
        self.earlier = earlier
        self.rules = rules
        common = sites.common_part(earlier) if earlier else None
        asked = greeting.model_copy(update={"wants": "data_summary", "agreement": common})
        self.greeting = Packet(asked)
        self.names = [str(name) for name in earlier["clients"]] if earlier else []
        self.known = frozenset(range(len(self.names)))
        """The clients that the run has already."""
        self._requirements = requirements
        self._stored_settings = stored_settings
        self._setbacks = setbacks
        self._summaries: dict[int, dict[str, Any]] = {}

    def check(self, reply: JoinReply) -> None:
        """Raise ValueError unless the site has the run's scenario and code."""
        self._requirements.check(reply)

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

    def lacking(self, router: NodeRouter, count: int) -> int:
        """How many new sites must still come for the run to have `count`."""
        return max(0, count - len(self.known | router.presence.present))

    def await_summaries(self, router: NodeRouter, count: int, timeouts: Timeouts) -> None:
        """Wait until the run has `count` sites, and for a quorum of those that it has already.

        Raises RunError if they do not come in time.
        """
        known = set(self.known)
        began = time.monotonic()

        def missing() -> set[int]:
            return still_awaited(router, known, self.rules)

        def words() -> str:
            unknown = self.lacking(router, count)
            noun = "sites" if unknown > 1 else "site"
            more = [f"{unknown} more {noun}"] if unknown else []
            return " and ".join([router.presence.label(missing()), *more] if missing() else more)

        wait_with_reminders(router, lambda: not words(), began + timeouts.wait_s, missing, words)
        if self.lacking(router, count):
            raise RunError(
                f"waited {timeouts.wait_s:g} s for {words()}. The sites that clients.count speaks "
                "of must all be there at the beginning. Start them, and then this server again."
            )
        if known:
            # No one has announced a new site, so it gets the time that it needs to dial.
            router.wait(lambda: False, began + timeouts.newcomer_s - time.monotonic())
            router.wait(lambda: not router.is_greeting, timeouts.timeout_s)
            require_quorum(router, known | router.presence.present, self.rules, timeouts.wait_s)

    def has_quorum(self, router: NodeRouter, present: Collection[int]) -> bool:
        """Whether a period could be trained by these clients."""
        members = (self.known | set(present)) - router.presence.retired
        return bool(present) and len(present) >= min(
            len(members), quorum_of(self.rules, len(members))
        )

    def propose(self, router: NodeRouter) -> Proposal:
        """Combine the summaries of the sites that are there. Raises InputError if they do not fit.

        Once a run has begun, one site whose summary does not fit does not hold up a quorum.
        """
        present = router.presence.present
        try:
            return self._propose(router, present, {})
        except InputError as error:
            # The site that has described its rows last is the likeliest to have brought the fault.
            for client in sorted(present, key=router.presence.nodes.__getitem__, reverse=True):
                if self.earlier and self.has_quorum(router, present - {client}):
                    with suppress(InputError):
                        barred = {self.names[client]: str(error)}
                        return self._propose(router, present - {client}, barred)
            raise

    def as_it_is(self, router: NodeRouter) -> Proposal:
        """The proposal to leave the run as it stands."""
        assert self.earlier is not None
        present = {self.names[client] for client in router.presence.present}
        return Proposal(agreement=self.earlier, away=frozenset(self.names) - present)

    def _propose(self, router: NodeRouter, clients: set[int], barred: dict[str, str]) -> Proposal:
        earlier = self.earlier
        summaries = {self.names[client]: self._summaries[client] for client in sorted(clients)}
        # After a site is forgotten the run is played again, without the rows that had spoiled it.
        aside = forgetting.rows_set_aside(router.monitor.folder.path)
        for site, rows in rows_to_set_aside(self._setbacks).items():
            aside[site] = aside.get(site, {}) | rows
        outcome = agree(
            self.scenario,
            summaries,
            earlier,
            retired=router.monitor.retired,
            set_aside=aside,
            stored=self._stored_settings,
        )
        agreement = outcome.agreement
        waiting = outcome.waiting
        settings = shared_fingerprint(self.scenario)
        if agreement and earlier and is_repeat(self._setbacks, agreement, earlier, settings):
            agreement = earlier
            held_back = self._setbacks[-1].period
            waiting = (f"{held_back} was held back, and waits for corrected rows or a new period.",)
        tasks = agreement["tasks"] if agreement else []
        had = len(earlier["tasks"]) if earlier else 0
        return Proposal(
            agreement=agreement,
            periods=tuple(task["name"] for task in tasks[had:]),
            waiting=waiting,
            away=frozenset(self.names) - summaries.keys(),
            barred=barred,
        )
