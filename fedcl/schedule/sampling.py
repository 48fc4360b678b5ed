"""Which of the clients that could train are asked to."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Annotated, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.registry import Registry
from fedcl.data import Indices


@dataclass(frozen=True)
class Candidates:
    """The clients that are present, online and idle, in order, and what is known of each."""

    clients: Indices
    rows: Indices
    """Training rows on its current task."""
    last_job: Indices
    """The serial number of its last job; -1 if it has had none."""
    last_loss: NDArray[np.float64]
    """The training loss that it last reported; inf if it has not."""


class Sampler(Component):
    """Picks clients. With neither `per_round` nor `fraction`, everyone takes part."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    """The guarantees that it keeps. For `example` it must read no client's loss or rows, and for
    `client` no client's chance may depend on another's. It is not inherited."""

    per_round: PositiveInt | None = None
    """How many clients' updates a round merges. Lower it for cheaper and noisier rounds."""
    fraction: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of all clients that a round merges, rounded and at least one. Use it in place of
    `per_round` to follow `clients.count`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.per_round and self.fraction:
            raise InputError("give per_round or fraction, not both", "fraction")
        return self

    def size(self, clients: int) -> int:
        """How many clients a round merges, out of so many."""
        return self.per_round or max(1, math.floor((self.fraction or 1) * clients + 0.5))

    @abstractmethod
    def choose(self, candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
        """Pick `count` different clients. There are always more candidates than that."""


class UniformSampler(Sampler):
    """Every candidate is equally likely."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")

    def choose(self, candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
        return draw.choice(candidates.clients, count, replace=False)


class BySize(Sampler):
    """Draws without replacement, in proportion to the rows of each client's current task."""

    def choose(self, candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
        return candidates.clients[_by_size(candidates, count, draw)]


class RoundRobin(Sampler):
    """Those who have waited longest, and then those with the lowest number."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)

    def choose(self, candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
        return candidates.clients[np.argsort(candidates.last_job, kind="stable")[:count]]


class PowerOfChoice(Sampler):
    """Cho et al. 2022, in the form that costs no traffic (rpow-d): draws a shortlist by size, and
    takes those whose last reported loss is highest."""

    shortlist: Annotated[float, Field(ge=1)] = 2.0
    """The length of the shortlist, as a multiple of the number to choose. Raise it to favour
    clients with a high loss more; at 1 the loss plays no part."""

    def choose(self, candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
        listed = _by_size(candidates, math.ceil(self.shortlist * count), draw)
        worst = np.argsort(-candidates.last_loss[listed], kind="stable")[:count]
        return candidates.clients.take(listed[worst])


def _by_size(candidates: Candidates, count: int, draw: np.random.Generator) -> Indices:
    # An exponential race. Empty clients finish last, and only fill places that are left.
    finish = draw.exponential(size=len(candidates.rows)) / np.maximum(candidates.rows, 1e-12)
    return np.argsort(finish)[:count]


SAMPLERS: Registry[Sampler] = Registry(
    "samplers",
    Sampler,  # type: ignore[type-abstract]
    {
        "uniform": UniformSampler,
        "size": BySize,
        "round-robin": RoundRobin,
        "power-of-choice": PowerOfChoice,
    },
)
