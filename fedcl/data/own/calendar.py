"""The periods of `data.public.calendar`. They open by the clock, since no site tells of a row."""

from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from itertools import islice, takewhile

from fedcl.core.errors import InputError
from fedcl.data.orders import MOST_TASKS
from fedcl.data.own import dates
from fedcl.data.own.options import FileOptions, Period

_SHORTEST_DAYS: dict[Period, int] = {
    "day": 1,
    "week": 7,
    "month": 28,
    "quarter": 89,
    "season": 89,
    "year": 365,
}
_LAST_YEAR = 2200


def today() -> date:
    """The day in UTC."""
    return datetime.now(UTC).date()


def first_periods(options: FileOptions, count: int = MOST_TASKS) -> tuple[str, ...]:
    """The names of so many periods from the calendar's beginning."""
    return tuple(islice(_periods(options), count))


def ended_periods(options: FileOptions, now: date) -> tuple[str, ...]:
    """The periods whose end, and the days of grace after it, have passed."""
    assert options.public and options.public.calendar
    day = now - timedelta(options.public.calendar.grace_days)
    current = dates.period_name(day, _period(options))
    return tuple(takewhile(lambda name: name < current, first_periods(options)))


def _periods(options: FileOptions) -> Iterator[str]:
    assert options.public and options.public.calendar
    first = options.public.calendar.first
    day = dates.one_date(f"{first}-01" if len(first) == 4 else first, None)
    if day is None:
        cause = f"'{first}' is not a year, a month or a day, such as 2026, 2026-01 or 2026-01-05"
        raise InputError(cause, "data.public.calendar.first")
    period = _period(options)
    last = None
    while day.year < _LAST_YEAR:
        if (name := dates.period_name(day, period)) != last:
            yield name
        last = name
        day += timedelta(_SHORTEST_DAYS[period])


def _period(options: FileOptions) -> Period:
    assert options.period is not None and options.period != "none"
    return options.period
