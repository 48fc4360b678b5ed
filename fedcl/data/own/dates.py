"""Dates as people write them, and the periods that they fall in.

The spellings are listed, because pandas' parser guesses: it takes `01.02.2024` for 2 January, and
names such as `T 1` for dates.
"""

import re
from collections.abc import Callable, Sequence
from datetime import date, datetime, timedelta

from fedcl.data.own.options import Period

TIME_OF_DAY = r"[T ,] ?\d{1,2}:\d\d.*$"

_DAYS = (
    "%Y %m %d",
    "%d %b %Y",
    "%d %B %Y",
    "%b %d %Y",
    "%B %d %Y",
    "%d %b %y",
    "%Y %b %d",
    "%a %d %b %Y",
    "%A %d %B %Y",
    "%A %B %d %Y",
)
_MONTHS = ("%Y %m", "%m %Y", "%b %Y", "%B %Y", "%Y %b", "%Y %B", "%b %y")
_EITHER_WAY = re.compile(r"(\d\d?)([/.-]) ?(\d\d?)\2 ?(\d{4}|\d\d)\.?")
_QUARTER = re.compile(r"Q([1-4])[ /-]*(\d{4})", re.IGNORECASE)
_SERIAL = re.compile(r"(3[6-9]|4\d|5[0-4])\d{3}([.,]\d+)?")
"""A spreadsheet's count of days, for the years 1998 to 2050."""
_NAMES: dict[Period, Callable[[date], str]] = {
    "day": date.isoformat,
    "week": lambda day: "{}-W{:02}".format(*day.isocalendar()[:2]),
    "month": lambda day: day.isoformat()[:7],
    "quarter": lambda day: f"{day.year}-Q{(day.month + 2) // 3}",
    "season": lambda day: _season(day),
    "year": lambda day: str(day.year),
}
_MOST_DAYS = 31
_MOST_MONTHS = 120


class DateError(ValueError):
    """The value at index `at` is no clear date. `key` is the option that would settle it."""

    def __init__(self, at: int, cause: str, key: str = "data.date_format") -> None:
        super().__init__(cause)
        self.at = at
        self.key = key


def is_date(text: str) -> bool:
    """Whether the text is a date in a known spelling, with or without a time of day."""
    text = re.sub(TIME_OF_DAY, "", text)
    return not text.isdecimal() and bool(_spelled(text) or any(_both_ways(text)))


def is_day_number(text: str) -> bool:
    """Whether the text could be a date as a number: 20240131, or a spreadsheet's 45322."""
    return bool(_SERIAL.fullmatch(text) or (text.isdecimal() and _spelled(text)))


def to_periods(
    texts: Sequence[str], form: str | None, period: Period | None
) -> tuple[list[str], Period | None]:
    """The name of each value's task, and the period if the values are dates."""
    serial = all(_SERIAL.fullmatch(text) for text in texts)
    monthly = False
    if form:
        form = _without_clock(form)
        days = [_parse(text, form) for text in texts]
        monthly = not re.search("%[dj]", form)
    elif serial and period:
        days = [_serial_day(text) for text in texts]
    elif serial and len(texts) > _MOST_DAYS:
        cause = f"'{texts[0]}' may be a spreadsheet's number for a date. If so, set data.period."
        raise DateError(0, cause, "data.period")
    else:
        spelled = [_spelled(text) for text in texts]
        monthly = all(found and found[1] for found in spelled)
        days = [s[0] if s else day for s, day in zip(spelled, _one_way(texts), strict=True)]
    known = [day for day in days if day]
    if not (form or period) and 2 * len(known) < len(days):
        return [f"{q[2]}-Q{q[1]}" if (q := _QUARTER.fullmatch(t)) else t for t in texts], None
    if None in days:
        at = days.index(None)
        cause = (
            f"'{texts[at][:60]}' is not a date{f' like {form}' if form else ''}. Mend it, or "
            "set data.date_format. If the column holds no dates, begin a run with "
            "data.period: none."
        )
        raise DateError(at, cause)
    if period is None:
        few = len({(day.year, day.month) for day in known}) <= _MOST_MONTHS
        daily = len(set(known)) <= _MOST_DAYS and not monthly
        period = "day" if daily else "month" if few else "year"
    return [_NAMES[period](day) for day in known], period


def one_date(text: str, form: str | None) -> date | None:
    """The date that a text shows by itself. None if it is none, or if it could be two.

    A `form` settles the order. A date that can be read one way only is read without it too, since
    a workbook's or a Parquet file's own dates come as 2024-01-31.
    """
    if form and (day := _parse(text, _without_clock(form))):
        return day
    if spelled := _spelled(text):
        return spelled[0]
    if _SERIAL.fullmatch(text):
        return _serial_day(text)
    readings = set() if form else set(_both_ways(text)) - {None}
    return readings.pop() if len(readings) == 1 else None


def period_name(day: date, period: Period) -> str:
    """The name of the task that a day falls in."""
    return _NAMES[period](day)


def _without_clock(form: str) -> str:
    return re.split(r"[T ,] ?%[HI]", form)[0]


def _serial_day(text: str) -> date:
    return date(1899, 12, 30) + timedelta(int(text[:5]))


def _season(day: date) -> str:
    """Three months from March on, named as in the north. A winter is of its December's year."""
    year, number = divmod(day.year * 4 + day.month // 3 - 1, 4)
    return f"{year}-{number + 1} {('spring', 'summer', 'autumn', 'winter')[number]}"


def _spelled(text: str) -> tuple[date, bool] | None:
    """A date that can be read one way only, and whether it names no more than a month."""
    if re.fullmatch(r"(19|20)\d{6}", text):
        text = f"{text[:4]} {text[4:6]} {text[6:]}"
    if len(text) > 32 or _EITHER_WAY.fullmatch(text) or re.fullmatch(r"\d+\.\d+", text):
        return None
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[\s/.,-]+", " ", text).replace("Sept ", "Sep ").split()
    if not 2 <= len(words) <= 4:
        return None
    for form in (*_DAYS, *_MONTHS):
        if (day := _parse(" ".join(words), form)) and 1800 < day.year < 2200:
            return day, form in _MONTHS
    return None


def _both_ways(text: str) -> tuple[date | None, date | None]:
    """With the day first, and with the month first. Nobody puts the month first with dots."""
    if not (found := _EITHER_WAY.fullmatch(text)):
        return None, None
    first, mark, second, year = found.groups()
    form = "%d %m %Y" if len(year) == 4 else "%d %m %y"
    swapped = None if mark == "." else _parse(f"{second} {first} {year}", form)
    return _parse(f"{first} {second} {year}", form), swapped


def _one_way(texts: Sequence[str]) -> list[date | None]:
    by_day, by_month = map(list, zip(*map(_both_ways, texts), strict=True))
    if by_day != by_month and by_day.count(None) == by_month.count(None):
        at = next(at for at, day in enumerate(by_day) if day != by_month[at])
        found = _EITHER_WAY.fullmatch(texts[at])
        assert found
        mark = found[2]
        year = "%Y" if len(found[4]) == 4 else "%y"
        raise DateError(
            at,
            f"'{texts[at]}' may have the day or the month first. Set data.date_format to "
            f'"%d{mark}%m{mark}{year}" or "%m{mark}%d{mark}{year}".',
        )
    return min(by_day, by_month, key=lambda days: days.count(None))


def _parse(text: str, form: str) -> date | None:
    try:
        return datetime.strptime(text, form).date()
    except (ValueError, re.error):
        return None
