"""Counts, sizes and durations as text, for the terminal, tables and reports alike."""

from rich.filesize import decimal

NOTHING = "\N{EN DASH}"
"""What a table shows for a value that is missing."""


def count(number: int, noun: str) -> str:
    """A number with its noun, in the singular or the plural, such as `1,200 rows`."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def ordinal(number: int) -> str:
    """A place in an order, such as `1st` or `12th`."""
    last = 0 if number % 100 in (11, 12, 13) else number % 10
    return f"{number}{({1: 'st', 2: 'nd', 3: 'rd'}).get(last, 'th')}"


def size(number: float | None) -> str:
    """A number of bytes in decimal units, such as `1.2 MB`."""
    return NOTHING if number is None else decimal(round(number))


def duration(seconds: float | None) -> str:
    """A time in seconds, minutes or hours, whichever is easiest to read."""
    if seconds is None:
        return NOTHING
    unit, length = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    value = seconds / length
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def ratio(times: float) -> str:
    """How many times something is, such as `8.5x` or `107x`."""
    return f"{times:,.{0 if times >= 10 else 1}f}x"
