"""Before the first round: waiting for sites, and settling what the data looks like."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from fedcl.core.errors import RunError
from fedcl.data import Catalog
from fedcl.schedule.schedules import RoundRules
from fedcl.sites.deployable import hold_own_rows
from fedcl.sites.protocol import refusal
from fedcl.sites.server.admission import Admission
from fedcl.sites.server.link import Link
from fedcl.sites.server.router import POLL_S, NodeRouter

REMINDER_S = 30.0
NEWCOMER_S = 5.0
"""A site that waits for its server dials at least once in this time."""


@dataclass(frozen=True)
class Timeouts:
    """How long a server waits for its sites, in seconds."""

    timeout_s: float = 120.0
    """How long a site may be out of reach, or at the least silent, before it is left out."""
    wait_s: float = 600.0
    """How long the server waits for sites before it begins."""
    linger_s: float = 10.0
    """How long the server of a finished run listens for sites that missed its end."""
    gather_s: float = 0.0
    """How long a period that is ready waits for the sites that have no rows for it yet."""

    @property
    def newcomer_s(self) -> float:
        """How long after its start a server listens for sites that it does not know of."""
        return min(self.gather_s, NEWCOMER_S)


def quorum_of(rules: RoundRules, members: int) -> int:
    """How many of so many sites must be there for a run to go on."""
    return max(members // 2 + 1 if rules.majority else 1, rules.quorum)


def still_awaited(router: NodeRouter, clients: set[int], rules: RoundRules) -> set[int]:
    """Those of these clients that are missing. A site that has found its own file unusable is
    waited for only if there is no quorum without it."""
    members = clients - router.presence.retired
    missing = members - router.presence.present
    spare = len(members - missing) >= quorum_of(rules, len(members))
    return missing - router.presence.stopped if spare else missing


def await_new_sites(
    router: NodeRouter,
    admission: Admission,
    rules: RoundRules,
    timeouts: Timeouts,
    excused: set[int],
) -> Catalog:
    """Wait for the sites of a new or extended run but the `excused`, and learn the catalog.

    The run takes the data that most sites have, so that a wrong file at the first site to join does
    not turn all the others away.
    """
    everyone = set(range(len(admission.names)))
    until = time.monotonic() + timeouts.wait_s

    def missing() -> set[int]:
        if hold_own_rows(admission.scenario):
            return still_awaited(router, everyone, rules) - excused
        return everyone - router.presence.present - router.presence.retired

    def decided() -> bool:
        return not missing() or 2 * len(_largest_group(router, admission)) > len(everyone)

    wait_with_reminders(router, decided, until, missing)
    if not router.presence.present:
        require_quorum(router, everyone, rules, timeouts.wait_s)
    catalog = admission.catalog = admission.replies[_largest_group(router, admission)[0]].catalog
    for client in sorted(router.presence.present):
        try:
            admission.admit(admission.replies[client])
        except ValueError as error:
            router.turn_away(client, str(error), final=False)
    wait_with_reminders(router, lambda: not missing(), until, missing)
    require_quorum(router, everyone, rules, timeouts.wait_s)
    _begin_without(router, everyone)
    return catalog


def await_known_sites(
    router: NodeRouter, expected: set[int], rules: RoundRules, timeouts: Timeouts
) -> None:
    """Wait for the `expected` sites of a resumed run, and for a quorum as long as it takes.

    Sites that are still running reconnect by themselves, so once there is a quorum the others are
    waited for no longer than the time-out.
    """

    def missing() -> set[int]:
        return expected - router.presence.retired - router.presence.present

    def enough() -> bool:
        members = expected - router.presence.retired
        return not missing() or len(members & router.presence.present) >= quorum_of(
            rules, len(members)
        )

    wait_with_reminders(router, enough, math.inf, missing)
    until = time.monotonic() + min(timeouts.timeout_s, timeouts.wait_s)
    wait_with_reminders(router, lambda: not missing(), until, missing)
    _begin_without(router, expected)


def wait_with_reminders(
    router: NodeRouter,
    done: Callable[[], bool],
    until: float,
    missing: Callable[[], set[int]],
    words: Callable[[], str] | None = None,
) -> None:
    """Wait for `done()` or the time `until`, and now and then log who is still missing.

    `words` names them where the server does not know every name yet.
    """
    router.presence.awaited = missing
    try:
        router.wait(done, min(1.0, until - time.monotonic()))
        while not done() and (left := until - time.monotonic()) > 0:
            limit = f" up to {left:.0f} s" if math.isfinite(left) else ""
            router.monitor.note(
                f"Waiting{limit} for {words() if words else router.presence.label(missing())}."
            )
            router.wait(done, min(REMINDER_S, left))
    finally:
        router.presence.awaited = None


def require_quorum(router: NodeRouter, clients: set[int], rules: RoundRules, wait_s: float) -> None:
    """Raise RunError unless a quorum of these clients is there, not counting the retired."""
    members = clients - router.presence.retired
    needed = quorum_of(rules, len(members))
    missing = members - router.presence.present
    if len(members) - len(missing) < needed and (missing or not members):
        label = router.presence.label(missing)
        raise RunError(
            f"waited {wait_s:g} s for {label}. The run needs {needed} to begin, "
            f"and has {len(members) - len(missing)}. Start them, and then this server again."
        )


def tell_why_not(link: Link, reason: str, sites: int, timeouts: Timeouts) -> None:
    """Tell every node why the run does not go on. So many `sites` get a moment to dial."""
    packet = refusal(reason, final=False)
    began = time.monotonic()
    told: set[int] = set()
    tickets: set[str] = set()
    while (waited_s := time.monotonic() - began) < timeouts.linger_s:
        online = link.nodes()
        tickets.update(filter(None, link.send([(node, packet) for node in online - told])))
        told |= online
        if tickets:
            tickets -= {ticket for ticket, _ in link.receive(tickets)}
        if not (tickets and online) and (len(told) >= sites or waited_s >= timeouts.gather_s):
            return
        link.pause(POLL_S)


def _begin_without(router: NodeRouter, expected: set[int]) -> None:
    for client in sorted(set(range(len(router.presence.names))) - router.presence.present):
        if client in expected - router.presence.retired:
            name = router.presence.names[client]
            said = f"Beginning without client {name}, who can still join."
            router.monitor.record("left_out", name, said)
        router.give_up(client)


def _largest_group(router: NodeRouter, admission: Admission) -> list[int]:
    """The largest group of clients with the same data; of equal ones, that of the first client."""
    groups: list[list[int]] = []
    for client in sorted(router.presence.present):
        catalog = admission.replies[client].catalog
        same = next((g for g in groups if admission.replies[g[0]].catalog == catalog), None)
        if same is None:
            groups.append([client])
        else:
            same.append(client)
    return max(groups, key=len, default=[])
