"""When clients are online. Availability is checked only when clients are sampled."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcl.core.options import Component, LocalPath
from fedcl.core.randomness import generator
from fedcl.core.registry import Registry
from fedcl.data import Indices, Roster
from fedcl.network import Duration

Waits = Callable[[Indices, float, np.random.Generator], NDArray[np.float64]]
"""Given clients and the time, the seconds until each is online: 0 if it is now, inf if it never
will be again, and NaN if only another draw can tell."""


class Availability(Component):
    """Says when each client is online, and so can be sampled."""

    @abstractmethod
    def waits(self, roster: Roster, seed: int) -> Waits:
        """Build the function that says how long each client of this run stays offline."""

    def digest(self) -> str | None:
        """A hash of the file that it reads, if any, so that a resumed run notices a change."""
        return None


class Always(Availability):
    """Everyone is always online."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        return lambda clients, now, draw: np.zeros(len(clients))


class Probability(Availability):
    """Each time that the server looks, each client is online by chance."""

    p: Annotated[float, Field(gt=0, le=1)]
    """The chance that a client is online when the server samples. Lower it to simulate clients that
    are seldom reachable."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        everyone = len(roster.names)
        return lambda clients, now, draw: np.where(
            draw.random(everyone)[clients] < self.p, 0, np.nan
        )


class Daily(Availability):
    """Each client is online for one stretch of each day, which starts at a time of its own."""

    online: Annotated[Duration, Field(gt=0)] = 8 * 3600.0
    """How long a client is online in each period. Shorten it to have fewer clients online at
    once."""
    period: Annotated[Duration, Field(gt=0)] = 24 * 3600.0
    """How often the pattern repeats, in simulated time. Shorten it for a run that lasts much less
    than a day."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        starts = generator(seed, "daily").random(len(roster.names)) * self.period

        def waits(clients: Indices, now: float, draw: np.random.Generator) -> NDArray[np.float64]:
            into = (now - starts[clients]) % self.period
            return np.where(into < self.online, 0, self.period - into)

        return waits


class FromTrace(Availability):
    """A file lists the times at which each client is online. An unlisted client never is."""

    path: LocalPath
    """A table (CSV, Parquet or xlsx) with the columns `client`, `start_s` and `end_s`. Write one
    row for each stretch of time in which a client is online."""

    def digest(self) -> str | None:
        return hashlib.sha256(self.path.read_bytes()).hexdigest() if self.path.is_file() else None

    def waits(self, roster: Roster, seed: int) -> Waits:
        from fedcl.schedule.traces import read_trace  # Only a trace needs the table libraries.

        who, start, end = read_trace(self.path, roster.names)

        def waits(clients: Indices, now: float, draw: np.random.Generator) -> NDArray[np.float64]:
            soonest = np.full(len(roster.names), np.inf)
            ahead = end > now
            np.minimum.at(soonest, who[ahead], np.maximum(start[ahead] - now, 0))
            return soonest[clients]

        return waits


AVAILABILITIES: Registry[Availability] = Registry(
    "availabilities",
    Availability,  # type: ignore[type-abstract]
    {"always": Always, "probability": Probability, "daily": Daily, "trace": FromTrace},
)
