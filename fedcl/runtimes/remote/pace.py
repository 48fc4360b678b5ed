"""How long a site can be expected to take, judged by its own and the other sites' times."""

from collections import defaultdict, deque
from statistics import median

REMEMBERED = 3


class Pace:
    """Remembers each site's latest times for each kind of request."""

    def __init__(self) -> None:
        self._times: dict[str, dict[int, deque[tuple[float, int]]]] = defaultdict(dict)

    def record(self, kind: str, client: int, seconds: float, rows: int) -> None:
        """A site took so long to answer a request about so many rows."""
        own = self._times[kind].setdefault(client, deque(maxlen=REMEMBERED))
        own.append((seconds, max(rows, 1)))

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
        own = times.pop(client, 0.0)
        return max(own, median(times.values() or [0.0]))
