"""The times at which a series never has rows: weekends, nights and holidays. They are no gaps."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask

Spans = tuple[tuple[int, int], ...]
"""Parts of the week, each from one minute until before another. The week begins on Monday."""
DAY = 24 * 60
WEEK = 7 * DAY
MOST_SPANS = 1000
_FIRST_MONDAY = 4 * DAY
"""1 January 1970 was a Thursday."""
_LEAST_TIMES = 3
_LEAST_SHARE = 0.8
"""A minute of the day or the week is closed if it was skipped so often, and so regularly."""
_LONGEST_HOLIDAY = 2
"""In days that would otherwise be open."""


@dataclass(frozen=True)
class Waits:
    """The waits between a client's rows that are longer than usual, in minutes of local time."""

    due: Indices
    """When each wait's next row was due."""
    came: Indices
    step: float

    @classmethod
    def between(
        cls, before: NDArray[np.float64], after: NDArray[np.float64], step: float
    ) -> "Waits":
        """From the clock at the rows on either side, and the usual step, all in seconds."""
        return cls(_minutes(before + step), _minutes(after), step / 60)

    def closed(self, firsts: NDArray[np.float64], lasts: NDArray[np.float64]) -> Mask:
        """By minute of the week, whether these waits skip it as a rule.

        The client's stretches without a long wait last from the `firsts` to the `lasts`.
        """
        short = (self.due < self.came) & (self.came - self.due < WEEK)
        skipped = _times_covered(self.due[short], self.came[short])
        seen = _times_covered(_minutes(firsts), _minutes(lasts + 60 * self.step))
        daily = _is_rule(skipped.reshape(7, DAY).sum(0), seen.reshape(7, DAY).sum(0))
        # A shop that shuts at noon on Saturdays is not shut on Monday afternoons.
        closed: Mask = _is_rule(skipped, seen) | (np.tile(daily, 7) & (seen == 0))
        return closed

    def are_closings(self, closed: Mask, longest: float) -> Mask:
        """Which waits are no `longest` seconds without the `closed` minutes, or are holidays."""
        if not closed.any():
            return np.zeros(len(self.due), np.bool_)
        open_before = np.append(0, np.cumsum(~closed))

        def open_until(minutes: Indices) -> Indices:
            total: Indices = minutes // WEEK * open_before[-1] + open_before[minutes % WEEK]
            return total

        missed = open_until(self.came) - open_until(self.due)
        slack = max(longest / 60 - self.step, 1)
        regular = (missed <= slack) & (missed < self.came - self.due)
        begins_whole = closed[self.due % WEEK] | (self.due % DAY == 0)
        ends_whole = closed[(self.came - 1) % WEEK] | (self.came % DAY == 0)
        whole_days = (begins_whole & ends_whole) | (self.step > DAY / 2)
        open_in_a_day = (~closed).reshape(7, DAY).sum(1).max()
        holidays: Mask = whole_days & (missed <= _LONGEST_HOLIDAY * open_in_a_day + slack)
        return regular | holidays


def to_spans(closed: Mask) -> Spans:
    """The closed minutes of the week in short."""
    edges = np.flatnonzero(np.diff(closed, prepend=False, append=False)).tolist()
    return tuple(zip(edges[::2], edges[1::2], strict=True))


def joined(several: Iterable[Spans]) -> Spans:
    """The spans of several clients. They stay apart, since each may keep its own hours."""
    return tuple(sorted({span for spans in several for span in spans})[:MOST_SPANS])


def without_rows(spans: Spans, clock: NDArray[np.float64]) -> Mask:
    """By minute of the week, whether it is in one of the spans that hold none of these rows."""
    seen = np.bincount(_minutes(clock) % WEEK, minlength=WEEK)
    closed = np.zeros(WEEK, np.bool_)
    for start, end in spans:
        closed[start:end] |= not seen[start:end].any()
    return closed


def _minutes(seconds: NDArray[np.float64]) -> Indices:
    return np.round(seconds / 60).astype(np.int64) - _FIRST_MONDAY


def _times_covered(starts: Indices, ends: Indices) -> Indices:
    """By minute of the week, how often it lies from one of the `starts` until before its end."""
    edges = np.bincount(starts % WEEK, minlength=WEEK) - np.bincount(ends % WEEK, minlength=WEEK)
    covered: Indices = np.cumsum(edges) + (ends // WEEK - starts // WEEK).sum()
    return covered


def _is_rule(skipped: Indices, seen: Indices) -> Mask:
    return (skipped >= _LEAST_TIMES) & (skipped >= _LEAST_SHARE * (skipped + seen))
