"""Named columns as a file holds them, and where in the file each row is."""

import math
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.catalog import Indices
from fedcl.data.naming import column_key

RENAME_IT = "If the file calls it otherwise, say so under data.rename."


@dataclass(frozen=True)
class Table:
    """Named columns, which can say where in their file a row is."""

    origin: str
    columns: dict[str, pa.ChunkedArray]
    rows: int
    place: Callable[[int], str]
    """A row's file and number, as a spreadsheet would show it."""
    semicolons: bool = False
    """Whether semicolons separate its cells, as they do where the comma is the decimal mark."""
    named_by_file: bool = False
    """Whether its column `file` was added, and holds the name of its one file."""
    named_by_row: bool = False
    """Whether each row names its own columns, as in JSON, so that any row may lack any."""

    def find(self, name: str) -> str | None:
        """The table's own spelling of a column's name, or None if it has no such column."""
        if name in self.columns:
            return name
        key = column_key(name)
        found = [column for column in self.columns if column_key(column) == key]
        return found[0] if len(found) == 1 else None

    def with_constant(self, name: str, value: str) -> "Table":
        """The table with a column that has this value in every row."""
        column = pa.chunked_array([pa.repeat(value, self.rows)])
        return replace(self, columns=self.columns | {name: column})

    def need(self, name: str, key: str = "") -> str:
        """As `find`, but a missing column is an error that suggests the nearest names."""
        if (found := self.find(name)) is None:
            hint = suggest(name, list(self.columns)[:200])
            raise InputError(f"{self.origin} has no column '{name}'. {hint} {RENAME_IT}", key)
        return found

    def renamed(self, new_name: Callable[[str], str]) -> "Table":
        """The table with other names for its columns, of which no two may become one."""
        names = {name: new_name(name) for name in self.columns}
        sources: dict[str, str] = {}
        for name, new in names.items():
            other = sources.setdefault(column_key(new), name)
            if other != name and (new, names[other]) != (name, other):
                cause = f"{self.origin}: both '{other}' and '{name}' would be called '{new}'"
                raise InputError(f"{cause}. Give one of them another name here.", "data.rename")
        return replace(self, columns={new: self.columns[name] for name, new in names.items()})

    def flat(self, name: str, key: str = "") -> pa.ChunkedArray:
        """The column. It is refused if it holds lists, records or bytes."""
        column = self.columns[name]
        if self.holds_arrays(name):
            cause = f"it holds an array of the shape {tuple(column.type.shape)}, not one value"
            raise self.fault(0, name, cause, key)
        if pa.types.is_nested(column.type) or "binary" in str(column.type):
            raise self.fault(0, name, f"it holds {column.type}, not numbers or text", key)
        return column

    def holds_arrays(self, name: str) -> bool:
        """Whether the column has an array in each row, as `array_column` makes one."""
        return isinstance(self.columns[name].type, pa.FixedShapeTensorType)

    def arrays(self, name: str) -> NDArray[Any]:
        """The arrays of such a column, as one whose first axis is by row."""
        arrays: NDArray[Any] = self.columns[name].combine_chunks().to_numpy_ndarray()
        return arrays

    def fault(self, row: int, column: str, cause: str, key: str = "") -> InputError:
        """An error that names the file, row and column of a cell."""
        return InputError(f"{self.place(row)}, column '{column}': {cause}", key)

    def take(self, rows: Indices) -> "Table":
        """Selects rows. Messages still name each by its place in the file."""
        if len(rows) == self.rows:
            return self
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=len(rows), place=lambda r: self.place(rows[r]))

    def then(self, others: Sequence["Table"], optional: Collection[str], key: str) -> "Table":
        """Appends the rows of other tables, which may lack the `optional` columns."""
        columns = {}
        tables = [self, *others]
        for name in self.columns:
            if name in optional and not all(other.find(name) for other in others):
                continue
            parts = [table.columns[table.need(name, key)] for table in tables]
            if any(table.holds_arrays(table.need(name)) for table in tables):
                if odd := [
                    t for t, p in zip(tables, parts, strict=True) if p.type != parts[0].type
                ]:
                    cause = f"its arrays have another shape or type than those of {self.origin}"
                    raise odd[0].fault(0, name, cause, key)
            elif len({part.type for part in parts}) > 1:
                parts = [as_text(part) for part in parts]
            columns[name] = pa.chunked_array(
                [c for part in parts for c in part.chunks], parts[0].type
            )
        starts = list(accumulate((table.rows for table in tables), initial=0))
        places = [table.place for table in tables]

        def place(row: int) -> str:
            at = bisect_right(starts, row, hi=len(places)) - 1
            return places[at](row - starts[at])

        semicolons = any(table.semicolons for table in tables)
        return Table(self.origin, columns, starts[-1], place, semicolons)


def array_column(arrays: NDArray[Any]) -> pa.ChunkedArray:
    """A column that has one of these arrays of numbers in each row."""
    dtype = np.uint8 if arrays.dtype == np.bool_ else arrays.dtype.newbyteorder("=")
    values = pa.array(np.ascontiguousarray(arrays, dtype).reshape(-1))
    kind = pa.fixed_shape_tensor(values.type, arrays.shape[1:])
    rows = pa.FixedSizeListArray.from_arrays(values, math.prod(arrays.shape[1:]))
    return pa.chunked_array([pa.ExtensionArray.from_storage(kind, rows)])


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Casts a column to text, with an empty text for a missing value."""
    return column.cast(pa.string()).fill_null("")


def numbered(origin: str, numbers: Indices | range, unit: str = "row") -> Callable[[int], str]:
    """A function that names a row by its file and its number there."""
    return lambda row: f"{origin}, {unit} {numbers[row]}"
