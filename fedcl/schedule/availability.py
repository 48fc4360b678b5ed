"""When clients are online. It is looked at when a client is sampled."""

import codecs
import csv
import io
import re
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
            data = self.path.read_bytes()
            wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
            delimiter, header, rows = _table(data.decode("utf-16" if wide else "utf-8-sig"))
        except (OSError, UnicodeError, csv.Error) as error:
            raise InputError(f"cannot read {self.path}: {error}", key) from error
        if not rows:
            raise InputError(f"{self.path} needs rows under the header client,start_s,end_s", key)
        known = {str(name): client for client, name in enumerate(roster.names)}
        stretches = []
        for line, cells in rows:
            row, where = dict(zip(header, cells, strict=False)), f"{self.path}, line {line}"
            if any(cells[len(header) :]):
                raise InputError(f"{where}: it has more cells than the header", key)
            name = row.get("client", "")
            client = known.get(name, known.get(name.removesuffix(".0")))
            if client is None:
                raise InputError(f"{where}: no client '{name}'. {suggest(name, known)}", key)
            try:
                start, end = (_seconds(row.get(c, ""), delimiter) for c in ("start_s", "end_s"))
            except ValueError as error:
                raise InputError(f"{where}: {error}", key) from error
            if end <= start:
                raise InputError(f"{where}: end_s must be after start_s", key)
            stretches.append((client, start, end))
        who, starts, ends = map(np.array, zip(*stretches, strict=True))
        return who, starts, ends


def _table(text: str) -> tuple[str, list[str], list[tuple[int, list[str]]]]:
    """The delimiter, the header, and the rows below it with their lines. Titles are passed over."""
    for delimiter in ",;\t":
        lines = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        rows = ([cell.strip() for cell in row] for row in lines)
        for cells in rows:
            header = ["_".join(re.findall(r"\w+", cell.lower())) for cell in cells]
            if {"client", "start_s", "end_s"} <= set(header):
                return delimiter, header, [(lines.line_num, row) for row in rows if any(row)]
    return ",", [], []


def _seconds(cell: str, delimiter: str) -> float:
    """Semicolons come from spreadsheets that write 1.234,5."""
    if delimiter != ";":
        return parse_duration(cell)
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):
        raise InputError(
            f"'{cell}' could be thousands or decimals. Write {re.sub('[.,]', '', cell)} or {cell}0"
        )
    return parse_duration(re.sub(r"^(\d+),(\d+)$", r"\1.\2", cell))


AVAILABILITIES: Registry[Availability] = Registry(
    "availabilities",
    Availability,  # type: ignore[type-abstract]
    {"always": Always, "probability": Probability, "daily": Daily, "trace": Trace},
)
