"""When each client moves on to its next task."""

from typing import Annotated, ClassVar

import numpy as np
from pydantic import Field, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.randomness import generator
from fedcl.core.registry import Registry
from fedcl.data import Indices, Roster

Over = tuple[int, int]
"""How many rounds are over, and how many there are."""


class Boundaries(Component):
    """Everyone moves on together, after `rounds_per_task` of the server's rounds."""

    own_clock: ClassVar[bool] = False

    def lengths(self, usual: Indices, roster: Roster, seed: int) -> Indices:
        """The rounds of each client's tasks, by client and position. `usual` is by position."""
        return np.broadcast_to(usual, roster.sizes.shape)


class OwnProgress(Boundaries):
    """A client moves on when it has itself trained for `rounds_per_task` rounds."""

    own_clock: ClassVar[bool] = True


class Drawn(Boundaries):
    """Each task of each client lasts a random number of the server's rounds."""

    spread: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """A task lasts Uniform(1 - spread, 1 + spread) times `rounds_per_task`, rounded. Raise it to
    put clients further out of step."""

    def lengths(self, usual: Indices, roster: Roster, seed: int) -> Indices:
        factors = [
            generator(seed, "boundaries", p).uniform(-1, 1, len(roster.names)) * self.spread + 1
            for p in range(len(usual))
        ]
        return np.maximum(np.rint(np.stack(factors, 1) * usual), 1).astype(np.int64)


class Listed(Boundaries):
    """Each task of each client lasts a given number of the server's rounds."""

    rounds: tuple[tuple[PositiveInt, ...], ...]
    """One list for each client, with the number of rounds that each of its tasks lasts. It takes
    the place of `rounds_per_task`."""

    def lengths(self, usual: Indices, roster: Roster, seed: int) -> Indices:
        key = "schedule.boundaries.rounds"
        lengths = np.zeros_like(roster.sizes)
        if len(self.rounds) != len(roster.names):
            raise InputError(f"has {len(self.rounds)} lists for {len(roster.names)} clients", key)
        for client, (rounds, order) in enumerate(zip(self.rounds, roster.orders, strict=True)):
            if len(rounds) != len(order):
                name = roster.names[client]
                raise InputError(f"client {name} has {len(order)} tasks, not {len(rounds)}", key)
            lengths[client, : len(rounds)] = rounds
        return lengths


BOUNDARIES = Registry(
    "boundaries",
    Boundaries,
    {"shared": Boundaries, "drawn": Drawn, "listed": Listed, "progress": OwnProgress},
)


class Timeline:
    """Says which task each client is on, given its clock: the number of rounds that count for
    it."""

    def __init__(
        self, boundaries: Boundaries, rounds: int | tuple[int, ...], roster: Roster, seed: int
    ) -> None:
        positions = roster.sizes.shape[1]
        if isinstance(rounds, tuple) and len(rounds) != positions:
            raise InputError(
                f"lists {len(rounds)} numbers for {positions} tasks", "schedule.rounds_per_task"
            )
        self.own_clock = boundaries.own_clock
        self.tasks = np.array([len(order) for order in roster.orders])
        self._held = np.arange(positions) < self.tasks[:, None]
        usual = np.broadcast_to(np.array(rounds), positions)
        lengths = boundaries.lengths(usual, roster, seed) * self._held
        self.ends: Indices = lengths.cumsum(1)
        self._starts = self.ends - lengths

    def finished(self, clocks: Indices) -> Indices:
        """How many tasks each client has finished, which is also its current task's position."""
        counts: Indices = ((self.ends <= clocks[:, None]) & self._held).sum(1)
        return counts

    def rounds_over(self, client: int, position: int, clock: int) -> tuple[Over, Over]:
        """How far a client with this clock is through its task at `position`, and through all."""
        start = int(self._starts[client, position])
        ends = self.ends[client]
        return (clock - start, int(ends[position]) - start), (clock, int(ends[-1]))

    def begun(self, clocks: Indices) -> Indices:
        """How many tasks each client has begun."""
        counts: Indices = ((self._starts < clocks[:, None]) & self._held).sum(1)
        return counts
