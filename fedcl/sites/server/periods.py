"""`serve --follow` between two periods: it waits until the sites' files hold the next one."""

import math
import time
from collections.abc import Collection

from fedcl.sites.server.discovery import Proposal, SchemaDiscovery
from fedcl.sites.server.rendezvous import Timeouts
from fedcl.sites.server.router import NodeRouter

LOOK_S = 0.5
RECONSIDER_S = 10.0
"""How often the same summaries are combined again, since a period may wait for a date."""

_Scene = tuple[frozenset[int], frozenset[int]]
"""The nodes that are connected, and the retired clients. A site whose files have changed dials
again, and is then a new node."""


class PeriodWatch:
    """Says when a period opens. It lives as long as the server, and so knows what it has tried."""

    def __init__(self, timeouts: Timeouts) -> None:
        self._timeouts = timeouts
        self._not_before = time.monotonic() + timeouts.newcomer_s
        self._tried: tuple[_Scene, tuple[str, ...] | None] | None = None
        """The last attempt to open periods. It is not repeated until something has changed."""
        self._offered: set[int] = set()
        """The nodes that have been offered the models which their sites lacked."""

    def await_period(
        self,
        discovery: SchemaDiscovery,
        router: NodeRouter,
        *,
        count: int,
        untold: Collection[int],
    ) -> Proposal:
        """The next period's agreement, as soon as `count` sites are known and it is ready.

        It adds no period if one of the `untold` clients has come for its models. Raises InputError
        if the summaries do not fit each other.
        """
        presence = router.presence
        proposal = None
        considered: tuple[_Scene, frozenset[int]] | None = None
        reconsider_at = math.inf
        open_at = math.inf
        said = ""
        presence.is_resting = True
        try:
            while True:
                router.wait(lambda: False, LOOK_S)
                now = time.monotonic()
                scene = frozenset(router.link.nodes()), frozenset(presence.retired)
                present = frozenset(presence.present)
                enough = discovery.has_quorum(router, present)
                enough &= not discovery.lacking(router, count)
                if not enough:
                    proposal = None
                elif considered != (scene, present) or now >= reconsider_at:
                    proposal = self._propose(discovery, router, scene)
                    reconsider_at = now + RECONSIDER_S
                considered = scene, present
                awaited = _without_rows(discovery, router, proposal)
                open_at = min(open_at, now + self._timeouts.gather_s) if proposal else math.inf
                is_complete = not awaited and not router.is_greeting and now >= self._not_before
                if proposal and (is_complete or now >= open_at):
                    self._tried = scene, proposal.periods
                    return proposal
                if not proposal and self._has_come_for_models(router, untold):
                    return discovery.as_it_is(router)
                presence.awaited = awaited.copy
                router.monitor.awaits_rows = enough
                words = _in_words(discovery, router, proposal, count, enough)
                if words != said and not router.is_greeting:
                    router.monitor.note(words)
                    said = words
        finally:
            presence.awaited = None
            router.monitor.awaits_rows = False

    def _propose(
        self, discovery: SchemaDiscovery, router: NodeRouter, scene: _Scene
    ) -> Proposal | None:
        """The proposal, if it adds a period and has not just failed."""
        if self._tried == (scene, None):
            return None
        tried = self._tried
        self._tried = scene, None  # which remains if the summaries do not fit
        proposal = discovery.propose(router)
        self._tried = tried
        return proposal if proposal.periods and tried != (scene, proposal.periods) else None

    def forget_attempt(self) -> None:
        """A period has been trained, so the same sites may open another."""
        self._tried = None

    def _has_come_for_models(self, router: NodeRouter, untold: Collection[int]) -> bool:
        presence = router.presence
        nodes = {presence.nodes[client] for client in presence.present.intersection(untold)}
        if nodes <= self._offered or router.is_greeting:
            return False
        self._offered = nodes
        return True


def _without_rows(
    discovery: SchemaDiscovery, router: NodeRouter, proposal: Proposal | None
) -> set[int]:
    """The clients that may yet bring rows of the newest period."""
    presence = router.presence
    members = (discovery.known | presence.present) - presence.retired
    if proposal is None:
        return set(members)
    rows = proposal.agreement.get("rows")
    if not rows:  # Private sites tell no counts.
        return set(members - presence.present)
    newest = proposal.periods[-1]
    return {client for client in members if not rows.get(presence.name(client), {}).get(newest)}


def _in_words(
    discovery: SchemaDiscovery,
    router: NodeRouter,
    proposal: Proposal | None,
    count: int,
    enough: bool,
) -> str:
    presence = router.presence
    if lacking := discovery.lacking(router, count):
        return f"Waiting for {lacking} more of the first {count} sites."
    if not enough:
        absent = discovery.known - presence.present - presence.retired
        return f"Waiting for {presence.label(absent)}: too few sites are there for a period."
    if proposal is None:
        return "Waiting for the rows of the next period."
    awaited = _without_rows(discovery, router, proposal)
    late = f" It waits a little for {presence.label(awaited)}." if awaited else ""
    return f"Period {proposal.periods[-1]} is ready.{late}"
