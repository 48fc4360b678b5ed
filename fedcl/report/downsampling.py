"""Ways to keep a bounded part of a large table while reading it only once."""

import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")

POINTS = 200
"""The most moments that a line or a lane shows."""


class NameSample(Generic[T]):
    """A record for each of the `size` names with the lowest hashes.

    That is a uniform sample, the same in every table, and no row of a name in it is ever missed.
    """

    def __init__(self, size: int, start: Callable[[], T]) -> None:
        self._size = size
        self._start = start
        self._highest = b""
        self.kept: dict[str, T] = {}
        self.partial = False

    def get(self, name: str) -> T | None:
        """The record of a name, made when it first appears, or None if it is not sampled."""
        if name not in self.kept:
            if len(self.kept) == self._size:
                self.partial = True
                if _hash(name) > self._highest:
                    return None
                del self.kept[max(self.kept, key=_hash)]
            self.kept[name] = self._start()
            self._highest = max(map(_hash, self.kept))
        return self.kept[name]

    def names(self) -> list[str]:
        """The sampled names, in natural order."""
        return sorted(self.kept, key=natural)


def natural(name: str) -> tuple[int, str]:
    """Sorts numbered names by number, before the others."""
    return (len(name) if name.isdecimal() else 1 << 30, name)


def stretch(moment: float, end: float, parts: int = POINTS) -> int:
    """Which of `parts` equal intervals up to `end` holds a moment. Moment 0 has its own."""
    return math.ceil(moment * parts / end) if end else 0


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most so many of the items, with the first and the last."""
    if len(items) <= most:
        return list(items)
    return [items[round(place * (len(items) - 1) / (most - 1))] for place in range(most)]


def _hash(name: str) -> bytes:
    return hashlib.blake2b(name.encode(), digest_size=8).digest()
