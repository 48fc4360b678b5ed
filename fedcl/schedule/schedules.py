"""When the server merges."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.registry import Registry
from fedcl.network import Duration
from fedcl.schedule.boundaries import BOUNDARIES, Boundaries


@dataclass(frozen=True)
class Rules:
    """A schedule as the numbers that the coordinator's one loop runs by."""

    slots: int
    """How many clients may be training at once."""
    goal: int
    """The number of updates at which the server merges."""
    rolling: bool
    """Whether clients train on across a merge, and a slot is filled again as soon as it is free."""
    quorum: int = 1
    deadline_s: float = math.inf
    max_staleness: float = math.inf


class Schedule(Component):
    rounds_per_task: PositiveInt | tuple[PositiveInt, ...] = 10
    """The rounds that a task lasts, or a list with a number for each position."""
    boundaries: Annotated[Boundaries, BOUNDARIES] = Field(default="shared", validate_default=True)
    """When each client moves on to its next task."""

    @abstractmethod
    def rules(self, sampled: int, clients: int) -> Rules:
        """`sampled` is how many of the `clients` a round samples."""


class Sync(Schedule):
    """Each round the server samples clients, waits for them and merges."""

    deadline: Annotated[Duration, Field(gt=0)] | None = None
    """How long a round waits. Updates that come later are wasted."""
    over_selection: Annotated[float, Field(ge=1)] = 1.0
    """Asks this many times the clients that it needs, and merges the first to answer."""
    quorum: PositiveInt = 1
    """The fewest updates that are merged. A round with fewer is skipped."""

    def rules(self, sampled: int, clients: int) -> Rules:
        if self.quorum > sampled:
            raise InputError(
                f"a round merges {sampled} clients, so it can never have {self.quorum}",
                "schedule.quorum",
            )
        asked = min(clients, math.ceil(sampled * self.over_selection - 1e-9))
        return Rules(asked, sampled, False, self.quorum, self.deadline or math.inf)


class Async(Schedule):
    """Clients train at their own pace, and a round is one merge."""

    buffer: PositiveInt = 1
    """How many updates the server collects for a merge."""
    concurrency: PositiveInt | None = None
    """How many clients train at once. By default as many as a round samples."""
    max_staleness: NonNegativeInt | None = None
    """An update that has missed more merges than this is wasted."""

    def rules(self, sampled: int, clients: int) -> Rules:
        for key, count in (("buffer", self.buffer), ("concurrency", self.concurrency or 0)):
            if count > clients:
                raise InputError(f"{count} is more than the {clients} clients", f"schedule.{key}")
        limit = math.inf if self.max_staleness is None else self.max_staleness
        return Rules(self.concurrency or sampled, self.buffer, True, max_staleness=limit)


SCHEDULES: Registry[Schedule] = Registry(
    "schedules",
    Schedule,  # type: ignore[type-abstract]
    {"sync": Sync, "async": Async},
)
