"""Finds the sites that take too long, judged by their own and the other sites' times."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from statistics import median

from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.presence import Presence

REMEMBERED = 3
SLOW = 3
"""At this multiple of its usual time a site is named in the log."""
STUCK = 10
"""At this multiple of its usual time a site is left out."""
LEAST_SLOW_S = 2.0
LEAST_STUCK_S = 5.0
UNKNOWN_SLOW_S = 30.0
"""When a site is named if no site has ever answered such a request."""


@dataclass
class Wait:
    """The wait for one answer."""

    kind: str
    rows: int | None
    """How many rows the site has to go through. None for a request that takes no work."""
    since: float = field(default_factory=time.monotonic)
    named: bool = False
    """Whether the log has said that the answer is overdue."""


class Pace:
    """Remembers each site's latest times for each kind of request."""

    def __init__(self) -> None:
        self._times: dict[str, dict[int, deque[tuple[float, int]]]] = defaultdict(dict)

    def record(self, kind: str, client: int, seconds: float, rows: int) -> None:
        """A site took so long to answer a request about so many rows."""
        latest = self._times[kind].setdefault(client, deque(maxlen=REMEMBERED))
        latest.append((seconds, max(rows, 1)))

    def usual_s(self, kind: str, client: int, rows: int) -> float | None:
        """The longer of this site's own time and the median of the others'. None if none is known.

        A time is stretched in proportion if it was for fewer rows, so a large site is not taken
        for a stuck one.
        """
        times = {
            other: max(seconds * max(1, rows / had) for seconds, had in latest)
            for other, latest in self._times[kind].items()
        }
        if not times:
            return None
        its_time = times.pop(client, 0.0)
        return max(its_time, median(times.values() or [0.0]))


class Watchdog:
    """Says which clients are no longer worth waiting for, and logs why."""

    def __init__(self, presence: Presence, timeout_s: float, monitor: Monitor) -> None:
        self._presence = presence
        self._timeout_s = timeout_s
        self._monitor = monitor
        self._pace = Pace()

    def answered(self, client: int, wait: Wait) -> None:
        """Learn from how long an answer took."""
        self._pace.record(wait.kind, client, time.monotonic() - wait.since, wait.rows or 1)

    def cut_off_too_long(self) -> list[int]:
        """The clients whose link has been gone for the whole time-out."""
        now = time.monotonic()
        gone = self._presence.cut_off_at.items()
        clients = [client for client, since in gone if now - since >= self._timeout_s]
        for name in map(self._presence.name, clients):
            self._monitor.record("left_out", name, f"No longer waiting for client {name}.")
        return clients

    def is_stuck(self, node: int, wait: Wait) -> bool:
        """Whether the client on this node is there, and has been silent for too long."""
        waited_s = time.monotonic() - wait.since
        if waited_s <= LEAST_SLOW_S:
            return False
        client = self._presence.client_on(node)
        if client is None or client in self._presence.absent:
            return False
        usual_s = 0.0 if wait.rows is None else self._pace.usual_s(wait.kind, client, wait.rows)
        name = self._presence.name(client)
        said = f"Client {name} is connected and has not answered for {waited_s:.0f} s."
        slow_s = UNKNOWN_SLOW_S
        limit_s = math.inf
        if usual_s is not None:
            slow_s = SLOW * usual_s
            limit_s = max(self._timeout_s, LEAST_STUCK_S, STUCK * usual_s)
        if waited_s > limit_s:
            self._monitor.record("stuck", name, f"{said} It is left out until it does.")
            return True
        if waited_s > slow_s and not wait.named:
            wait.named = True
            if math.isfinite(limit_s):
                said += f" It is left out at {limit_s:.0f} s."
            self._monitor.note(said)
        return False
