"""Numbers and names as people read them."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.filesize import decimal

from fedcl.metrics.names import is_loss

NOTHING = "\N{EN DASH}"
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class Score:
    """What a run is scored by. Anything but accuracy is a loss."""

    key: str

    @property
    def is_accuracy(self) -> bool:
        return not is_loss(self.key)

    @property
    def name(self) -> str:
        return re.sub(r"\b(nll|elbo)\b", lambda word: word[0].upper(), words(self.key))

    @property
    def title(self) -> str:
        bound = "a bound on NLL; " if "elbo" in self.key else ""
        return self.name if self.is_accuracy else f"{self.name} ({bound}lower is better)"

    @property
    def format(self) -> str:
        """For Python and for Vega alike."""
        return ".1%" if self.is_accuracy else ".2f"

    def show(self, value: float | None) -> str:
        return NOTHING if value is None else f"{value:{self.format}}"

    def gap(self, value: float | None, sign: str = "") -> str:
        """A difference between two scores."""
        if value is None:
            return NOTHING
        return f"{100 * value:{sign}z.1f} pp" if self.is_accuracy else f"{value:{sign}z.2f}"


def legible(text: str) -> str:
    """Control characters spelt out, since neither XML nor UTF-8 can hold them all."""
    return text if text.isprintable() else _UNPRINTABLE.sub(lambda c: ascii(c[0])[1:-1], text)


def words(key: str) -> str:
    return key.replace("_", " ")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ordinal(number: int) -> str:
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number}{({1: 'st', 2: 'nd', 3: 'rd'}).get(last, 'th')}"


def size(number: float | None) -> str:
    return NOTHING if number is None else decimal(round(number))


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    unit, length = next(
        ((u, s) for u, s in (("h", 3600), ("min", 60)) if seconds >= 2 * s), ("s", 1)
    )
    value = seconds / length
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def plain(value: Any, key: str = "") -> str:
    """Any value of a summary. The end of its key gives the unit."""
    if value is None:
        return NOTHING
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        if key.endswith("bytes"):
            return size(value)
        if key.endswith("_s"):
            return duration(value)
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:z.4g}"
    if isinstance(value, list):
        more = f" and {len(value) - 12:,} more" if len(value) > 12 else ""
        return ", ".join(plain(item, key) for item in value[:12]) + more
    if isinstance(value, Mapping):
        return "; ".join(f"{name} {text}" for name, text in pairs(value))
    return str(value)


def leaves(tree: Mapping[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Each value that is there, under its dotted key."""
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{above}{key}.")
        elif value is not None:
            yield f"{above}{key}", value


def pairs(tree: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (words(key.removesuffix("_s")).replace(".", " "), plain(value, key))
        for key, value in leaves(tree)
    ]
