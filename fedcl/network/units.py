"""Numbers with units: durations, latencies, data rates and training speeds."""

import math
import re
from decimal import Decimal
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

from fedcl.core.errors import InputError

UNLIMITED = "unlimited"

_AMOUNT = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)\s*(\D*)")
_SECONDS = {
    unit: Decimal(seconds)
    for seconds, units in {
        "0.000001": "us \N{MICRO SIGN}s \N{GREEK SMALL LETTER MU}s",
        "0.001": "ms",
        "1": "s sec second seconds",
        "60": "min minute minutes",
        "3600": "h hour hours",
        "86400": "d day days",
    }.items()
    for unit in units.split()
}
# Someone who writes `mb/s` or `MBPS` is not minding case, so neither says bits or bytes.
_RATE = re.compile(r"(?P<prefix>[KMGT]i|[kKMGT]?)(?P<word>(?i:bits?|bytes?)|b|B)(?:/s|ps)")
_PREFIXES = {
    "": 1,
    "k": 1000,
    **{letter: 1000**power for power, letter in enumerate("KMGT", 1)},
    **{f"{letter}i": 1024**power for power, letter in enumerate("KMGT", 1)},
}


def parse_duration(text: object) -> float:
    """Seconds, from `30 s`, `2 min`, `1 h`, `1 d` or a bare number of seconds."""
    advice = "Write a time such as '50 ms', '30 s', '2 min', '1 h' or '1 d'"
    number, unit = _split(text, advice)
    if unit and unit not in _SECONDS:
        raise InputError(f"unknown unit '{unit}'. {advice}")
    if number < 0:
        raise InputError(f"a time cannot be negative, as {text!r} is")
    return _finite(abs(number) * _SECONDS[unit or "s"], text)


def parse_latency(text: object) -> float:
    """Seconds. A bare number other than 0 is refused: it could as well be milliseconds."""
    number, unit = _split(text, "Write a time such as '50 ms'")
    if number and not unit:
        raise InputError(f"{text} needs its unit, such as '{text} ms'")
    return parse_duration(text)


def parse_rate(text: object) -> float:
    """Bytes per second, from `5 Mbit/s`, `20 Mbps`, `2 MB/s` or `unlimited`."""
    if text == UNLIMITED:
        return math.inf
    advice = f"Write a rate such as '5 Mbit/s' (b is bits), '2 MB/s' (B is bytes) or '{UNLIMITED}'"
    number, unit = _split(text, advice)
    if not unit:
        raise InputError(f"{text} needs its unit, such as '{text} Mbit/s' or '{text} MB/s'")
    match = _RATE.fullmatch(unit)
    if match is None:
        raise InputError(f"unknown unit '{unit}'. {advice}")
    in_bytes = match["word"] == "B" or match["word"].lower().startswith("byte")
    return _positive(number * _PREFIXES[match["prefix"]] / (1 if in_bytes else 8), text)


def parse_speed(text: object) -> float:
    """Examples per second, from a bare number or `unlimited`."""
    if text == UNLIMITED:
        return math.inf
    advice = f"Write a bare number such as 1000, or '{UNLIMITED}'"
    number, unit = _split(text, advice)
    if unit:
        raise InputError(f"it takes no unit. {advice}")
    return _positive(number, text)


def _split(text: object, advice: str) -> tuple[Decimal, str]:
    # Decimals, so that `50 ms` is the float nearest to 0.05 and not a product of two roundings.
    match = _AMOUNT.fullmatch(str(text).strip())
    if match is None:
        raise InputError(f"cannot read {text!r}. {advice}")
    return Decimal(match[1]), match[2]


def _finite(number: Decimal, text: object) -> float:
    if math.isinf(float(number)):
        raise InputError(f"{text!r} is too large")
    return float(number)


def _positive(number: Decimal, text: object) -> float:
    if float(number) <= 0:
        raise InputError(f"it must be above 0, not {text!r}")
    return _finite(number, text)


Duration = Annotated[
    float,
    BeforeValidator(parse_duration),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string"}]}),
]
"""Seconds, written with a unit or as a bare number."""
