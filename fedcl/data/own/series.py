"""A table's rows as time series: their order, their gaps, and the windows that fit in them."""

from dataclasses import dataclass

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask
from fedcl.data.own.closings import Spans, Waits, joined, to_spans, without_rows
from fedcl.data.own.records import Records

GAP = 1.5
"""Two rows that are more than this many of their client's usual steps apart have a gap between.
Where steps are irregular, as a phone's sensors give them, a gap is ten times a long step. The
time in which a series is closed, such as a weekend, does not count."""


@dataclass(frozen=True)
class Series:
    """The rows in time order, client by client and group by group."""

    order: Indices
    starts: Mask
    """For each place in `order`, whether a new client, group or stretch without gaps begins."""
    steps: dict[int, float]
    """By client, the usual time between two rows."""
    closed: Spans = ()
    """The parts of the week in which some client has no rows as a rule."""

    @classmethod
    def of(cls, records: Records, known: Spans = ()) -> "Series":
        """Sort the rows. Without a time they keep the order of their file, and have no gaps.

        A few rows do not show when their series is closed, so a run's closings may be `known`.
        """
        clients = records.role("client").codes
        keys = [records.role("group").codes, clients]
        keys += [] if records.given_test is None else [records.given_test.astype(np.int64)]
        order = np.lexsort(keys if records.time is None else [records.time, *keys])
        starts = changes([key[order] for key in keys])
        if records.time is None or not len(order):
            return cls(order, starts, {})
        waits = np.diff(records.time[order], prepend=np.nan)
        waits[starts] = np.nan
        steps = {}
        closed = []
        owners = (keys[0] if records.groups_apart else clients)[order]
        edges = np.flatnonzero(changes([owners]))
        for first, client_waits in zip(edges, np.split(waits, edges[1:]), strict=True):
            step = 0.0
            longest = 0.0
            if len(apart := client_waits[client_waits > 0]):
                step = steps[int(owners[first])] = float(np.median(apart))
                near_step = np.abs(client_waits - step) <= step / 8
                regular = near_step.sum() > 0.7 * (client_waits >= 0).sum()
                longest = GAP * step if regular else 10 * float(np.quantile(apart, 0.9))
            if (client_waits == 0).mean() > 1 / 3 and not records.groups_apart:
                repeated_row = order[first + (client_waits == 0).argmax()]
                raise InputError(
                    f"{records.place(repeated_row)} has the same time as "
                    "another row, so their order is not clear. Name the column that tells their "
                    "series apart, as data.client or data.group, or give data.time finer parts.",
                    "data.time",
                )
            places = slice(first, first + len(client_waits))
            gaps = client_waits > longest
            if records.clock is not None and gaps.any():
                clock = records.clock[order[places]]
                breaks = starts[places] | gaps
                long = Waits.between(clock[np.flatnonzero(gaps) - 1], clock[gaps], step)
                shut = long.closed(clock[breaks], clock[np.roll(breaks, -1)])
                closed.append(to_spans(shut))
                shut |= without_rows(known, clock)
                gaps[np.flatnonzero(gaps)] = ~long.are_closings(shut, longest)
            starts[places] |= gaps
        return cls(order, starts, steps, joined(closed))

    def window_ends(self, length: int, horizon: int, *sides: Indices | Mask) -> Indices:
        """The places at which a window ends, such that it and its target lie in one stretch.

        A stretch also ends where one of the `sides`, which are by row, changes its value.
        """
        starts = self.starts | changes([side[self.order] for side in sides], len(self.order))
        stretch = np.cumsum(starts)
        span = length - 1 + horizon
        return np.flatnonzero(stretch[span:] == stretch[: max(len(stretch) - span, 0)]) + length - 1

    def carry_forward(self, values: np.ndarray) -> None:
        """Replace each NaN, in place, by the last reading before it in its stretch, if any."""
        places = np.arange(len(self.order))
        for column in values.T:
            if np.isnan(column).any():
                ordered = column[self.order]
                last = np.maximum.accumulate(np.where(self.starts | ~np.isnan(ordered), places, 0))
                column[self.order] = ordered[last]


def changes(keys: list[Indices | Mask], length: int | None = None) -> Mask:
    """The places at which any key differs from the place before, and the first place."""
    changed = np.zeros(len(keys[0]) if length is None else length, dtype=np.bool_)
    changed[:1] = True
    for key in keys:
        changed[1:] |= key[1:] != key[:-1]
    return changed
