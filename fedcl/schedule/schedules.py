"""When the server merges."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeInt, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.options import Component, as_written
from fedcl.core.registry import Registry
from fedcl.network import Duration
from fedcl.schedule.boundaries import BOUNDARIES, Boundaries


@dataclass(frozen=True)
class RoundRules:
    """A schedule, reduced to the numbers that the coordinator's loop needs."""

    slots: int
    """How many clients may be training at once."""
    goal: int
    """The number of updates at which the server merges."""
    rolling: bool
    """Whether clients train on across a merge, and a slot is filled again as soon as it is free."""
    quorum: int = 1
    """The fewest updates that are merged."""
    deadline_s: float = math.inf
    """How long a round waits for updates."""
    max_staleness: float = math.inf
    """The most merges that an update may have missed."""
    majority: bool = True
    """Whether real sites need a majority to go on, because the scenario names no quorum."""


class Schedule(Component):
    """Decides how many clients train at once, and when the server merges their updates."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    """The guarantees that it keeps. Both need to know beforehand how many rounds each client will
    train for. It is not inherited."""

    rounds_per_task: PositiveInt | tuple[PositiveInt, ...] = 10
    """How many rounds a task lasts, or a list with a number for each position in the sequence.
    Raise it if tasks end before they are learned."""
    boundaries: Annotated[Boundaries, BOUNDARIES] = as_written("shared")
    """When each client moves on to its next task. By default all move together. Change it to have
    clients on different tasks at the same time."""

    @abstractmethod
    def rules(self, sampled: int, clients: int) -> RoundRules:
        """The rules for a run of so many `clients`, of which each round merges `sampled`."""


class Sync(Schedule):
    """Each round the server samples clients, waits for them and merges."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")

    deadline: Annotated[Duration, Field(gt=0)] | None = None
    """How long a round waits, such as `30 s`. Later updates are discarded. Set it so that slow
    clients cannot hold up the rest."""
    over_selection: Annotated[float, Field(ge=1)] = 1.0
    """A round asks this many times the clients that it needs, and merges the first to answer. Raise
    it to wait less for stragglers, at the cost of discarded work."""
    quorum: PositiveInt | None = None
    """The fewest updates that are merged. A round with fewer is skipped. By default a simulation
    needs one, and real sites need a majority, for which their server waits. Raise it so that a few
    clients cannot decide a round alone."""

    def rules(self, sampled: int, clients: int) -> RoundRules:
        if self.quorum and self.quorum > sampled:
            raise InputError(
                f"a round merges {sampled} clients, so it can never have {self.quorum}",
                "schedule.quorum",
            )
        asked = min(clients, math.ceil(sampled * self.over_selection - 1e-9))
        quorum = self.quorum or 1
        deadline_s = self.deadline or math.inf
        return RoundRules(
            slots=asked,
            goal=sampled,
            rolling=False,
            quorum=quorum,
            deadline_s=deadline_s,
            majority=not self.quorum,
        )


class Async(Schedule):
    """Clients train at their own pace, and a round is one merge."""

    buffer: PositiveInt = 1
    """How many updates the server collects for a merge. Raise it for fewer and steadier merges."""
    concurrency: PositiveInt | None = None
    """How many clients train at once, by default as many as a round samples. Raise it for more
    updates per second, which are also staler."""
    max_staleness: NonNegativeInt | None = None
    """An update that has missed more merges than this is discarded. Set it if very slow clients
    pull the model back."""

    def rules(self, sampled: int, clients: int) -> RoundRules:
        for key, count in (("buffer", self.buffer), ("concurrency", self.concurrency or 0)):
            if count > clients:
                raise InputError(f"{count} is more than the {clients} clients", f"schedule.{key}")
        limit = math.inf if self.max_staleness is None else self.max_staleness
        return RoundRules(
            slots=self.concurrency or sampled, goal=self.buffer, rolling=True, max_staleness=limit
        )


SCHEDULES: Registry[Schedule] = Registry(
    "schedules",
    Schedule,  # type: ignore[type-abstract]
    {"sync": Sync, "async": Async},
)
