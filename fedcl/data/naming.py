"""The names of columns, labels, clients and tasks: when two are one, and how they sort."""

import re
import unicodedata
from typing import Any

_MONTHS = (
    "january",
    "february",
    "march",
    "april",
    "may",
    "june",
    "july",
    "august",
    "september",
    "october",
    "november",
    "december",
)
_MONTH = {name[:size]: at for at, name in enumerate(_MONTHS, 1) for size in (3, 4, None)}
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
_WHOLE = re.compile(r"(-?[0-9]+)[.,]0{1,2}")


def tidy(text: str) -> str:
    """A value without what saving a file does to it: padding, split accents, `3.0` for `3`."""
    text = " ".join(unicodedata.normalize("NFC", text).strip("\0\ufeff").split())
    if len(text) > 1 and text[0] == text[-1] == '"':
        text = text[1:-1]
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def fold(text: str) -> str:
    """What is left of a value when letter case and a full stop after it do not count."""
    return unicodedata.normalize("NFKC", text).casefold().removesuffix(".") or text


def column_key(name: str) -> str:
    """`Site ID`, `site_id` and `SITE-ID` name one column."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", tidy(name)).casefold()).strip()


def as_name(text: str) -> int | str:
    """Turns the name of a client or task into an integer if it is spelled as one."""
    return int(text) if _INTEGER.fullmatch(text) else text


def month_number(text: str) -> int | None:
    """1 for `January` or `Jan`, and so on. None for any other text."""
    return _MONTH.get(fold(text))


def in_order(text: str) -> tuple[bool, float, str]:
    """Numbers by size, then the rest. Two names sort alike whichever others there are."""
    return (False, float(text), text) if _NUMBER.fullmatch(text) else (True, 0.0, text)


def in_sequence(text: str) -> tuple[Any, ...]:
    """As `in_order`, with `week 2` before `week 10` and `Jan` before `Feb`."""
    if _NUMBER.fullmatch(text):
        return 0, float(text), text
    if month := month_number(text):
        return 1, month, text
    pieces = re.split(r"([0-9]{1,18})", text.casefold())
    return 2, [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)], text
