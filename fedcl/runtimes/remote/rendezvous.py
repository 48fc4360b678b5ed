"""Before the first round: waiting for sites, and settling what the data looks like."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from fedcl.core.errors import RunError
from fedcl.data import Catalog, Roster
from fedcl.runtimes.remote.admission import Admission
from fedcl.runtimes.remote.router import NodeRouter

REMINDER_S = 30.0


@dataclass(frozen=True)
class Timeouts:
    """How long a server waits for its sites, in seconds."""

    timeout_s: float = 120.0
    """How long a site may be out of reach before the run goes on without it."""
    wait_s: float = 600.0
    """How long the server waits for sites before it begins."""
    linger_s: float = 10.0
    """How long the server of a finished run listens for sites that missed its end."""


def await_new_sites(
    router: NodeRouter, admission: Admission, quorum: int, timeouts: Timeouts
) -> tuple[Catalog, Roster]:
    """Wait for the sites of a new run, and learn the catalog and the roster from them.

    The run takes the data that most sites have, so that a wrong file at the first site to join does
    not turn all the others away.
    """
    everyone, until = len(admission.names), time.monotonic() + timeouts.wait_s

    def decided() -> bool:
        return (
            len(router.present) == everyone or 2 * len(_largest_group(router, admission)) > everyone
        )

    _wait(router, decided, until)
    if not router.present:
        _require(router, quorum, timeouts)
    catalog = admission.catalog = admission.replies[_largest_group(router, admission)[0]].catalog
    for client in sorted(router.present):
        try:
            admission.admit(admission.replies[client])
        except ValueError as error:
            router.turn_away(client, str(error))
    _wait(router, lambda: not _missing(router), until)
    _require(router, quorum, timeouts)
    admission.roster = admission.draw_roster(catalog, router.present)
    return catalog, admission.roster


def await_known_sites(router: NodeRouter, quorum: int, timeouts: Timeouts) -> None:
    """Wait for the sites of a resumed run.

    Sites that are still running reconnect by themselves, so once there is a quorum the others are
    waited for no longer than the time-out.
    """
    _wait(router, lambda: len(router.present) >= quorum, time.monotonic() + timeouts.wait_s)
    if len(router.present) >= quorum:
        rest_s = min(timeouts.timeout_s, timeouts.wait_s)
        _wait(router, lambda: not _missing(router), time.monotonic() + rest_s)
    _require(router, quorum, timeouts)


def wait_with_reminders(
    router: NodeRouter, done: Callable[[], bool], until: float, whom: Callable[[], str]
) -> None:
    """Wait for `done()` or the time `until`, and now and then log who is still missing."""
    router.wait(done, min(1.0, until - time.monotonic()))
    while not done() and (left := until - time.monotonic()) > 0:
        router.note(f"Waiting up to {left:.0f} s for {whom()}.")
        router.wait(done, min(REMINDER_S, left))


def _wait(router: NodeRouter, done: Callable[[], bool], until: float) -> None:
    wait_with_reminders(router, done, until, lambda: router.label(_missing(router)))


def _require(router: NodeRouter, quorum: int, timeouts: Timeouts) -> None:
    missing = _missing(router)
    if len(router.present) < quorum:
        raise RunError(
            f"waited {timeouts.wait_s:g} s for {router.label(missing)}. The run needs {quorum} to "
            f"begin, and has {len(router.present)}. Start them, and then this server again."
        )
    if missing:
        router.note(f"Beginning without {router.label(missing)}, who can still join.")
    for client in missing:
        router.give_up(client)


def _missing(router: NodeRouter) -> list[int]:
    return sorted(set(range(len(router.policy.names))) - router.present)


def _largest_group(router: NodeRouter, admission: Admission) -> list[int]:
    """The largest group of clients with the same data; of equal ones, that of the first client."""
    groups: list[list[int]] = []
    for client in sorted(router.present):
        own = admission.replies[client].catalog
        same = next((g for g in groups if admission.replies[g[0]].catalog == own), None)
        if same is None:
            groups.append([client])
        else:
            same.append(client)
    return max(groups, key=len, default=[])
