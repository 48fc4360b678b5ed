"""Which periods are ready to become tasks, judged from each client's numbers of rows alone."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

import numpy as np

from fedcl.core.formatting import count
from fedcl.data.naming import in_sequence
from fedcl.data.own.terms import LEAST_ROWS
from fedcl.data.period_rules import PeriodRules

SLIVER = 0.25
"""Fewer rows than this share of a client's usual number do not count towards a quorum."""
USUAL_OVER = 6
"""A client's usual number of rows is the median of so many of its periods before."""
AWAITED_FOR = 3
"""A client that has had no rows in so many tasks in a row is no longer waited for."""
_MOST_NAMES = 5

Counts = Mapping[str, int]
"""One client's training rows, by period."""


@dataclass(frozen=True)
class Opening:
    """The periods that open now, in order, and a sentence for each one that waits."""

    periods: tuple[str, ...]
    waiting: tuple[str, ...] = ()


def typical_rows(sizes: Iterable[int]) -> int:
    """The size of the period that the median row is in. No number of stray dates moves it."""
    ordered = np.sort(np.fromiter(sizes, np.int64))
    if not len(ordered):
        return 0
    return int(ordered[np.searchsorted(ordered.cumsum(), ordered.sum() / 2)])


def real_periods(rows: Counts, typical: int | None = None) -> set[str]:
    """The periods of which a client has more than a sliver.

    A period is measured against those before it. A handful of rows is also measured against the
    `typical` period, so that a mistyped year cannot be taken for the client's beginning.
    """
    typical = typical_rows(rows.values()) if typical is None else typical
    real = set()
    before: list[int] = []
    for period in sorted(rows, key=in_sequence):
        size = rows[period]
        if not size or size < min(LEAST_ROWS, SLIVER * typical):
            continue
        if not before or size >= SLIVER * median_low(before[-USUAL_OVER:]):
            real.add(period)
        before.append(size)
    return real


def open_periods(
    rows: Mapping[str, Counts],
    tasks: Sequence[str],
    passed: Collection[str],
    rules: PeriodRules,
    *,
    dated: bool,
) -> Opening:
    """The periods that follow a run's `tasks`, given each client's `rows`.

    `passed` are the periods whose rows went to a later task for want of a quorum. They stay there.
    """
    typical = typical_rows(size for counts in rows.values() for size in counts.values())
    periods = sorted({*tasks, *(p for counts in rows.values() for p in counts)}, key=in_sequence)
    places = {period: at for at, period in enumerate(periods)}
    holders: list[list[str]] = [[] for _ in periods]
    final: dict[str, int] = {}
    for client, counts in rows.items():
        for place in sorted(places[period] for period in real_periods(counts, typical)):
            holders[place].append(client)
            final[client] = place
    opened = [places[task] for task in tasks]
    settled = {*tasks, *passed}
    latest: dict[str, int] = {}
    reasons = {}
    for place, period in enumerate(periods):
        latest |= dict.fromkeys(holders[place], place)
        if period in settled or (dated and opened and place < min(opened)):
            continue
        # A period may open behind a later one, or a mistyped year would block all before it.
        behind = bool(opened) and place < opened[-1]
        since = min(opened[-AWAITED_FOR:]) if len(opened) >= AWAITED_FOR else 0
        begun = {client for client, at in (final if behind else latest).items() if at >= since}
        begun.update(holders[place])
        needed = max(len(begun) // 2 + 1 if rules.majority else 1, min(rules.quorum, len(rows)))
        if len(holders[place]) >= needed:
            opened.append(place)
        else:
            reasons[place] = _why_it_waits(period, holders[place], needed, len(begun))
    new = opened[len(tasks) :]
    waiting = [reason for place, reason in reasons.items() if place > max(new, default=-1)]
    return Opening(tuple(periods[place] for place in new), tuple(waiting))


def _why_it_waits(period: str, holders: list[str], needed: int, begun: int) -> str:
    if not holders:
        return f"Period {period} waits: it has only a sliver of the usual rows."
    names = ", ".join(holders[:_MOST_NAMES]) + (" and others" if holders[_MOST_NAMES:] else "")
    return (
        f"Period {period} waits: it has rows at {names}, and needs them at "
        f"{count(needed, 'client')}, where {begun} have begun. schedule.quorum sets that number."
    )
