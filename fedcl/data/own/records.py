"""A user's rows as they were read: nothing is split, filled in or scaled yet."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.examples import Grouping, Mask
from fedcl.data.mapped import Mapped
from fedcl.data.own.options import Period, Role
from fedcl.data.own.terms import ORDERING
from fedcl.data.record import TargetKind

Values = NDArray[Any] | Mapped
_VALUES_AT_ONCE = 1 << 17


@dataclass(frozen=True)
class Records:
    """The inputs of a user's rows, and the label, client and task of each."""

    values: Values
    """An array's rows, or a table's number columns. A missing value is NaN."""
    full_scale: int
    features: tuple[str, ...]
    """A table's input columns. Empty for an array."""
    categories: Mapping[str, Grouping]
    roles: Mapping[Role, Grouping]
    period: Period | None
    given_test: Mask | None
    """The rows of `test_path`."""
    files: Mapping[str, str]
    place: Callable[[int], str]
    given_validation: Mask | None = None
    """The rows that the data itself sets aside for validation."""
    target_names: tuple[str, ...] = ()
    targets: NDArray[np.float64] | None = None
    """Numbers to predict, of the shape (rows, targets). A missing value is NaN."""
    target_kind: TargetKind = "numbers"
    arrays: NDArray[Any] | None = None
    """In place of `targets`, each row's mask or other array."""
    time: NDArray[np.float64] | None = None
    ids: NDArray[np.uint64] | None = None
    """A hash of each row's value in the column `data.public.id`."""
    time_columns: tuple[str, ...] = ()
    clock: NDArray[np.float64] | None = None
    """For time series with dates, the local time, which nights and weekends follow."""
    ordering: int = ORDERING
    """That of the run's agreement."""
    texts: Grouping | None = None
    """The column of free text, from which the `encoded` columns were computed."""
    encoded: frozenset[str] = frozenset()
    groups_apart: bool = False
    """Whether each group's rows must be read without a look at any other's, as privacy needs."""
    left_out: tuple[str, ...] = ()
    """The columns that are no inputs because they would flatter the score."""

    def __len__(self) -> int:
        return len(self.values)

    @property
    def numeric(self) -> tuple[str, ...]:
        """The names of the input columns that hold numbers, in the order of `values`."""
        return tuple(name for name in self.features if name not in self.categories)

    def role(self, role: Role) -> Grouping:
        """Groups the rows by label, client or task. Without that column all are in one group."""
        return self.roles.get(role) or Grouping(np.zeros(len(self), dtype=np.int64), ("",))

    def array_digests(self) -> NDArray[np.uint64]:
        """A number for each row's mask or other array to predict. 0 if there are none."""
        if self.arrays is None:
            return np.zeros(len(self), np.uint64)
        return np.array([zlib.crc32(row.astype("<f8")) for row in self.arrays], np.uint64)

    def take(self, rows: Indices) -> "Records":
        """Selects rows. Messages still name each by its place in the file."""
        if len(rows) == len(self):
            return self
        values = self.values
        texts = self.texts
        by_row = ("given_test", "given_validation", "targets", "arrays", "time", "clock", "ids")
        return replace(
            self,
            **{
                name: column[rows] for name in by_row if (column := getattr(self, name)) is not None
            },
            texts=texts and Grouping(texts.codes[rows], texts.names),
            values=replace(values, rows=values.rows[rows])
            if isinstance(values, Mapped)
            else values[rows],
            categories={n: Grouping(g.codes[rows], g.names) for n, g in self.categories.items()},
            roles={role: Grouping(g.codes[rows], g.names) for role, g in self.roles.items()},
            place=lambda row: self.place(rows[row]),
        )

    def blocks(self, rows: Indices | None = None) -> Iterator[tuple[Indices, NDArray[np.float64]]]:
        """Copies of a few rows at a time, as [rows, channels, values in a channel]."""
        rows = np.arange(len(self)) if rows is None else rows
        channels, *rest = self.values.shape[1:]
        step = max(_VALUES_AT_ONCE // max(channels * math.prod(rest), 1), 1)
        for start in range(0, len(rows), step):
            some = rows[start : start + step]
            block = self.values[some].astype(np.float64, copy=False)
            yield some, block.reshape(len(some), channels, math.prod(rest))
