"""A quantity across clients: one value for all, a list with one each, or a distribution.

Values are kept as they were written, so that a saved scenario shows the user's own units.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar

import numpy as np
from pydantic import BeforeValidator, Field, NonNegativeFloat
from pydantic_core import CoreSchema, core_schema

from fedcl.core.errors import InputError, suggest
from fedcl.core.options import Component
from fedcl.core.randomness import generator

T = TypeVar("T")
Parse = Callable[[object], float]


def _plain(given: Any) -> Any:
    if isinstance(given, bool) or not isinstance(given, str | int | float):
        raise InputError(f"expected one value, not {given!r}")
    return given


Amount = Annotated[str | int | float, BeforeValidator(_plain)]


class Distribution(Component):
    """Values that are drawn once per client."""

    @abstractmethod
    def check(self, parse: Parse) -> None:
        """Refuse parameters that make no sense for the quantity that `parse` reads."""

    @abstractmethod
    def draw(self, parse: Parse, clients: int, seed: int, purpose: str) -> list[float]:
        """One value per client."""


class Uniform(Distribution):
    """Each client's value is drawn evenly between two bounds."""

    kind: str = "uniform"
    low: Amount
    """The least value, in the quantity's own units. Move it away from `high` to make clients differ
    more."""
    high: Amount
    """The greatest value, in the quantity's own units."""

    def check(self, parse: Parse) -> None:
        if _bounded(parse, self.low, "low") > _bounded(parse, self.high, "high"):
            raise InputError(f"{self.high} is below low, {self.low}", "high")

    def draw(self, parse: Parse, clients: int, seed: int, purpose: str) -> list[float]:
        low = parse(self.low)
        high = parse(self.high)
        return [generator(seed, purpose, client).uniform(low, high) for client in range(clients)]


class LogNormal(Distribution):
    """Each client's value is median x exp(sigma x a standard normal draw)."""

    kind: str = "lognormal"
    median: Amount
    """The value that half of the clients exceed, in the quantity's own units."""
    sigma: Annotated[float, Field(ge=0, le=10)]
    """The standard deviation of the values' natural logarithm. Raise it to make clients differ
    more; at 0 all have the median."""

    def check(self, parse: Parse) -> None:
        _bounded(parse, self.median, "median")

    def draw(self, parse: Parse, clients: int, seed: int, purpose: str) -> list[float]:
        median = parse(self.median)
        normals = (generator(seed, purpose, client).standard_normal() for client in range(clients))
        return [median * math.exp(self.sigma * normal) for normal in normals]


class Mix(Distribution):
    """A few values, each held by an exact share of the clients."""

    kind: str = "mix"
    values: tuple[Amount, ...]
    """The values that clients can have, such as one for fast links and one for slow ones."""
    shares: tuple[NonNegativeFloat, ...]
    """The share of the clients that has each value, in the same order. They must add up to 1."""

    def check(self, parse: Parse) -> None:
        for place, value in enumerate(self.values):
            _at(parse, value, f"values.{place}")
        if len(self.shares) != len(self.values):
            raise InputError(f"{len(self.shares)} shares for {len(self.values)} values", "shares")
        # Loose enough for thirds that are written as 0.33.
        if abs(sum(self.shares) - 1) > 0.011:
            raise InputError(f"they add up to {sum(self.shares):g}, not 1", "shares")

    def draw(self, parse: Parse, clients: int, seed: int, purpose: str) -> list[float]:
        due = np.round(np.array(self.shares) / sum(self.shares) * clients, 9)
        counts = due.astype(int)
        counts[np.argsort(counts - due, kind="stable")[: clients - counts.sum()]] += 1
        values = np.repeat([parse(value) for value in self.values], counts)
        # One order for every purpose, so that like mixes make the same clients slow in each.
        return [float(value) for value in generator(seed, "mix").permutation(values)]


DISTRIBUTIONS: dict[str, type[Distribution]] = {
    "uniform": Uniform,
    "lognormal": LogNormal,
    "mix": Mix,
}
Spread = str | float | tuple[str | float, ...] | Distribution


@dataclass(frozen=True)
class PerClient:
    """Marks a scenario field as one value for all clients, a list, or a distribution.

    Write it as `Annotated[Spread, PerClient(parse)]`, where `parse` reads one value with its unit.
    """

    parse: Parse

    def draw(self, spread: Spread, clients: int, seed: int, key: str) -> list[float]:
        """Each client's value. `key` is the field's dotted key, which also addresses the draws."""
        if isinstance(spread, Distribution):
            return spread.draw(self.parse, clients, seed, key)
        if isinstance(spread, tuple):
            return [self.parse(value) for value in one_each(spread, clients, key)]
        return [self.parse(spread)] * clients

    def _read(self, given: Any) -> Spread:
        if isinstance(given, dict):
            kind = given.get("kind")
            if not isinstance(kind, str):
                raise InputError(f"a distribution needs a 'kind'. {suggest('', DISTRIBUTIONS)}")
            if kind not in DISTRIBUTIONS:
                raise InputError(f"unknown kind '{kind}'. {suggest(kind, DISTRIBUTIONS)}", "kind")
            given = DISTRIBUTIONS[kind].model_validate(given)
        if isinstance(given, Distribution):
            given.check(self.parse)
            return given
        if isinstance(given, list | tuple):
            for place, value in enumerate(given):
                _at(self.parse, value, str(place))
            return tuple(given)
        self.parse(given)
        return given if isinstance(given, str | int) else float(given)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            self._read, serialization=core_schema.plain_serializer_function_ser_schema(_write)
        )

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        return {"type": ["string", "number", "array", "object"]}


def one_each(values: Sequence[T], clients: int, key: str) -> Sequence[T]:
    """The list `values`, which must have one for each client. Raises InputError otherwise."""
    if len(values) != clients:
        raise InputError(f"lists {len(values)} values, but there are {clients} clients", key)
    return values


def _write(spread: Spread) -> Any:
    if isinstance(spread, Distribution):
        return spread.model_dump(mode="json")
    return list(spread) if isinstance(spread, tuple) else spread


def _at(parse: Parse, value: object, key: str) -> float:
    try:
        return parse(value)
    except InputError as error:
        raise InputError(error.message, key) from None


def _bounded(parse: Parse, value: object, key: str) -> float:
    if math.isinf(number := _at(parse, value, key)):
        raise InputError("it cannot be unlimited. A mix can make some clients unlimited", key)
    return number
