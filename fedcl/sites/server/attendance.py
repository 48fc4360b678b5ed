"""Keeps a run from going on without its quorum, and readmits sites that have lost their state."""

import math
import time
from collections.abc import Callable, Collection
from typing import Protocol

import numpy as np

from fedcl.data import Indices
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import RoundAbandoned
from fedcl.server.state import CoordinatorState
from fedcl.sites.protocol import SiteCatalog
from fedcl.sites.server.rendezvous import quorum_of, wait_with_reminders
from fedcl.sites.server.router import NodeRouter
from fedcl.sites.server.versions import StateVersions

GATHER_S = 10.0
"""How long the rest get once a quorum is back. Sites that left together often return together."""


class Membership(Protocol):
    """What the handshake has settled about a run's sites."""

    replies: dict[int, SiteCatalog]
    """By client, its site's latest account of itself."""

    @property
    def sizes(self) -> Indices:
        """The training rows by client and position. It is a new array whenever they change."""

    def most_rows(self, client: int) -> float:
        """The most rows that a client may claim to have trained on."""


class Attendance:
    """Knows which sites a round needs, and which of them are missing."""

    def __init__(
        self,
        resolved: ResolvedScenario,
        router: NodeRouter,
        admission: Membership,
        versions: StateVersions,
    ) -> None:
        self.resolved = resolved
        self.router = router
        self.versions = versions
        self.missed: dict[int, list[list[int]]] = {}
        """By client, the first and last round of each absence."""
        self.absent_at_start: set[int] = set()
        self._replies = admission.replies
        self._checked = dict[int, SiteCatalog]()
        self.admission = admission
        self._active: set[int] = set()
        self._positions = np.zeros(resolved.clients, np.int64)

    @property
    def members(self) -> set[int]:
        """The clients that have work left in this round, and are not retired."""
        return self._active - self.router.presence.retired

    @property
    def _voters(self) -> set[int]:
        """The members, but for those whose sites have said that they hold no row of their task."""
        sizes = self.admission.sizes
        empty = {
            client
            for client in self.members & self._replies.keys()
            if not sizes[client, self._positions[client]]
        }
        return self.members - empty or self.members

    @property
    def has_quorum(self) -> bool:
        """Whether enough members are connected, or are still waited for."""
        members = self._voters
        router = self.router
        # `async` waits for no one, so its rounds would be used up while sites are cut off.
        there = (
            members & router.presence.present
            if self.resolved.rules.rolling
            else members - router.presence.absent
        )
        return there == members or len(there) >= quorum_of(self.resolved.rules, len(members))

    def open_round(self, state: CoordinatorState) -> list[int]:
        """Apply retirements, and start afresh the clients whose sites lack their state.

        Returns those clients.
        """
        resolved = self.resolved
        table = state.client_table
        number = state.round + 1
        self._positions = resolved.timeline.finished(table.clock)
        unfinished = self._positions < resolved.timeline.tasks
        active = unfinished & (resolved.first_round <= number) & (number <= resolved.last_round)
        self._active = set(np.flatnonzero(active).tolist())
        state.retired = sorted(self.router.presence.retired)
        self.absent_at_start = self.members & self.router.presence.absent
        for client in (lacking := self.lacking_state()):
            name = resolved.roster.names[client]
            self.router.monitor.record(
                "started_afresh",
                name,
                f"Client {name} has lost its state, and starts afresh from the global "
                "model. What its methods remembered is lost.",
            )
            del self.versions.accepted[client]
            state.start_afresh(client)
        return lacking

    def close_round(self, number: int, missed: Collection[int]) -> None:
        """Note the clients that had no part in this round because they were away."""
        for client in self.members.intersection(missed):
            spans = self.missed.setdefault(client, [])
            if spans and spans[-1][1] == number - 1:
                spans[-1][1] = number
            else:
                spans.append([number, number])

    def lacking_state(self) -> list[int]:
        """The clients that have just joined without the state that their next job starts from."""
        lacking = []
        for client, reply in self._replies.items():
            if self._checked.get(client) is not reply:
                if self.versions.accepted.get(client) in (None, *reply.states):
                    self._checked[client] = reply
                else:
                    lacking.append(client)
        return lacking

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        """As `NodeRouter.wait`, but raises RoundAbandoned if the round cannot go on as it began."""
        self.router.wait(lambda: self._is_broken() or done(), seconds)
        self.check()

    def check(self) -> None:
        """Raise RoundAbandoned if the quorum is lost, or a client has to start afresh."""
        if self._is_broken():
            raise RoundAbandoned

    def await_quorum(self) -> None:
        """Wait for as long as it takes, and say for whom."""
        router = self.router

        def missing() -> set[int]:
            return self._voters - router.presence.present

        members = len(self._voters)
        label = router.presence.label(missing())
        router.monitor.record(
            "waiting",
            "",
            f"Round {router.monitor.round + 1} waits for {label}: it needs "
            f"{quorum_of(self.resolved.rules, members)} of {members} sites. Start them, or retire "
            "those that have left with `fedcl retire`.",
        )
        wait_with_reminders(router, lambda: self.has_quorum, math.inf, missing)
        wait_with_reminders(router, lambda: not missing(), time.monotonic() + GATHER_S, missing)

    def _is_broken(self) -> bool:
        return not self.has_quorum or bool(self.lacking_state())
