"""A site's memory of the figures that it has disclosed.

Two means whose rows differ by one give that row away. So each figure is kept with a sketch of the
rows behind it, and is repeated until those differ by ten from the rows of each earlier value.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedcl.data.catalog import Indices
from fedcl.data.cuts import draw_lots
from fedcl.data.own.terms import LEAST_ROWS
from fedcl.data.placements import Placements

Sketch = list[int]
"""How many rows hash to each bucket. It holds no row, so an erased row leaves nothing here."""
BUCKETS = 256


def buckets(keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """The bucket of each key."""
    lots = draw_lots(keys.ravel(), 0, "sketch") % np.uint64(BUCKETS)
    return lots.astype(np.int64).reshape(keys.shape)


def sketch(keys: NDArray[np.uint64]) -> Sketch:
    """The sketch of rows, given a key for the content of each."""
    counts: Sketch = np.bincount(buckets(keys), minlength=BUCKETS).tolist()
    return counts


def distance(first: Sketch, second: Sketch) -> int:
    """How many rows at the least were added, erased or corrected between two sketches."""
    if len(first) != len(second):  # One of them is a bare count.
        return abs(sum(first) - sum(second))
    change = np.subtract(first, second)
    return int(max(change[change > 0].sum(), -change[change < 0].sum()))


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class Figure(_Record):
    """One value of a figure, and the rows behind it."""

    value: Any
    used: Sketch
    """The rows that it was computed from."""
    pool: Sketch | None = None
    """The rows that a split drew those from. Erasing one of them can move many across the split."""

    def apart(self, other: "Figure") -> int:
        """By how many rows, at the least, two values differ."""
        used = distance(self.used, other.used)
        if self.pool is None or other.pool is None:
            return used
        return min(used, distance(self.pool, other.pool) or used)


class TaskRows(_Record):
    """A site's rows in one task, when it last described them."""

    train: int
    digest: int
    told: int
    """The number of training rows that the server was told."""


class Disclosures(_Record):
    """All that a site has said of its rows. It stays at the site."""

    figures: dict[str, list[Figure]] = Field(default_factory=dict)
    tasks: dict[str, TaskRows] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    """By SHA-256, the name of each file that it has described."""
    settled: list[str] = Field(default_factory=list)
    """The tasks that the sites have agreed on."""
    unrecorded: bool = False
    """Whether the site trained before it kept any record. Its moments may then be known."""
    period: str | None = None
    features: tuple[str, ...] = ()
    """The input columns that the digests in `tasks` cover."""
    placements: Placements | None = None
    """The side and the task of each of its rows. None of that is ever disclosed."""

    def tell(self, name: str, now: Figure) -> Any:
        """The value to disclose: an earlier one of nearly the same rows, or else this one."""
        earlier = self.figures.setdefault(name, [])
        nearest = min(reversed(earlier), key=now.apart, default=None)
        if nearest is not None and now.apart(nearest) < LEAST_ROWS:
            return nearest.value
        earlier.append(now)
        return now.value

    def rows_to_score(self, name: str, targets: NDArray[Any]) -> Indices:
        """The places of the held-out rows that a score may cover, given their `targets`.

        A score comes with counts of labels or sums of targets, and cannot be repeated for a new
        model. So if only a few rows have changed, enough others are left out to hide them.
        """
        bits = targets.astype(np.float64).view(np.uint64)
        keys = (bits ^ (bits >> np.uint64(32))).sum(1)
        earlier = self.figures.setdefault(name, [])
        # The server has never seen this sketch, so it cannot tell which rows are left out.
        order = np.random.default_rng(sketch(keys)).permutation(len(keys))
        for left_out in (0, *range(LEAST_ROWS, len(keys))):
            now = Figure(value=None, used=sketch(keys[order[left_out:]]))
            gaps = {now.apart(figure) for figure in earlier}
            if not any(0 < gap < LEAST_ROWS for gap in gaps):
                if 0 not in gaps and len(keys):
                    earlier.append(now)
                return np.sort(order[left_out:])
        return order[:0]

    def tell_size(self, task: str, size: int, late: Mapping[str, int]) -> int:
        """The number of training rows to disclose for a task of the run, which has `size`.

        `late` says how many of them are of which other periods. Fewer than ten are not counted.
        """
        told = 0
        for period, rows in late.items():
            if rows >= LEAST_ROWS and (period in self.tasks or task not in self.tasks):
                counted = self.tell(f"late/{task}/{period}", Figure(value=rows, used=[rows]))
                told += min(counted, self.tasks[period].told) if period in self.tasks else counted
        size -= sum(late.values())
        if late and size < LEAST_ROWS and task not in self.tasks:
            return told
        return told + self._tell_own_size(task, size)

    def tell_labels(self, task: str, label_rows: Sequence[int], size: int) -> tuple[int, ...]:
        """The rows of each label to disclose in a task, for which the site has told a `size`."""
        codes = np.repeat(np.arange(len(label_rows), dtype=np.uint64), label_rows)
        told = self.tell(f"labels/{task}", Figure(value=list(label_rows), used=sketch(codes)))
        return tuple(math.ceil(rows * size / sum(told)) for rows in told)

    def _tell_own_size(self, task: str, size: int) -> int:
        # Without a task column the summary has one task, and the scenario cuts it into several.
        rows = self.tasks.get(task) or self.tasks.get("")
        if rows is not None:
            size = round(size * rows.told / rows.train) if rows.train else rows.told
        if size:
            size = self.tell(f"size/{task}", Figure(value=size, used=[size]))
        if size and rows is None:  # A later summary must not count these rows more exactly.
            self.tell(f"train/{task}", Figure(value=size, used=[size]))
        return size if rows is None else min(size, rows.told)
