"""When clients are online. It is looked at when a client is sampled."""

import csv
import io
from abc import abstractmethod
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedcl.core.errors import InputError, suggest
from fedcl.core.options import Component, LocalPath
from fedcl.core.randomness import generator
from fedcl.core.registry import Registry
from fedcl.data import Indices, Roster
from fedcl.network import Duration, parse_duration

Waits = Callable[[Indices, float, np.random.Generator], NDArray[np.float64]]
"""Given clients and the time, the seconds until each is online: 0 if it is now, inf if it never
will be again, and NaN if only another draw can tell."""


class Availability(Component):
    @abstractmethod
    def waits(self, roster: Roster, seed: int) -> Waits: ...


class Always(Availability):
    """Everyone is always online."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        return lambda clients, now, draw: np.zeros(len(clients))


class Probability(Availability):
    """Each time that the server looks, each client is online by chance."""

    p: Annotated[float, Field(gt=0, le=1)]
    """That chance."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        everyone = len(roster.names)
        return lambda clients, now, draw: np.where(
            draw.random(everyone)[clients] < self.p, 0, np.nan
        )


class Daily(Availability):
    """Each client is online for one stretch of each day, which starts at a time of its own."""

    online: Annotated[Duration, Field(gt=0)] = 8 * 3600.0
    """The length of that stretch."""
    period: Annotated[Duration, Field(gt=0)] = 24 * 3600.0
    """The length of a day."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        starts = generator(seed, "daily").random(len(roster.names)) * self.period

        def waits(clients: Indices, now: float, draw: np.random.Generator) -> NDArray[np.float64]:
            into = (now - starts[clients]) % self.period
            return np.where(into < self.online, 0, self.period - into)

        return waits


class Trace(Availability):
    """Stretches of being online, from a file. A client that it does not list never is."""

    path: LocalPath
    """A CSV file with the columns `client`, `start_s` and `end_s`."""

    def waits(self, roster: Roster, seed: int) -> Waits:
        who, start, end = self._read(roster)

        def waits(clients: Indices, now: float, draw: np.random.Generator) -> NDArray[np.float64]:
            soonest, ahead = np.full(len(roster.names), np.inf), end > now
            np.minimum.at(soonest, who[ahead], np.maximum(start[ahead] - now, 0))
            return soonest[clients]

        return waits

    def _read(self, roster: Roster) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
        key = "clients.availability.path"
        try:
            text = self.path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {self.path}: {error}", key) from error
        lines = csv.reader(io.StringIO(text), delimiter=max(",;\t", key=text[:200].count))
        rows = [(lines.line_num, [c.strip() for c in row]) for row in lines if "".join(row).strip()]
        header = [cell.lower() for cell in rows[0][1]] if rows else []
        if not {"client", "start_s", "end_s"} <= set(header) or len(rows) < 2:
            raise InputError(f"{self.path} needs rows under the header client,start_s,end_s", key)
        known = {str(name): client for client, name in enumerate(roster.names)}
        stretches = []
        for line, cells in rows[1:]:
            row, where = dict(zip(header, cells, strict=False)), f"{self.path}, line {line}"
            if (name := row.get("client", "")) not in known:
                raise InputError(f"{where}: no client '{name}'. {suggest(name, known)}", key)
            try:
                start, end = (
                    parse_duration(row.get(column, "")) for column in ("start_s", "end_s")
                )
            except ValueError as error:
                raise InputError(f"{where}: {error}", key) from error
            if end <= start:
                raise InputError(f"{where}: end_s must be after start_s", key)
            stretches.append((known[name], start, end))
        who, starts, ends = map(np.array, zip(*stretches, strict=True))
        return who, starts, ends


AVAILABILITIES: Registry[Availability] = Registry(
    "availabilities",
    Availability,  # type: ignore[type-abstract]
    {"always": Always, "probability": Probability, "daily": Daily, "trace": Trace},
)
