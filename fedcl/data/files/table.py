"""Named columns as a file holds them, and where in the file each row is."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from fedcl.core.errors import InputError, suggest
from fedcl.data.catalog import Indices
from fedcl.data.naming import column_key, tidy

HEAD = 60
"""How many rows from the top are searched for the header."""
_FIGURE = re.compile(r"[\d\s.,:/+-]+")


@dataclass(frozen=True)
class Table:
    origin: str
    columns: dict[str, pa.ChunkedArray]
    rows: int
    place: Callable[[int], str]
    """A row's file and number, as a spreadsheet would show it."""
    semicolons: bool = False
    """Whether it was saved as where the comma is the decimal mark."""

    def find(self, name: str) -> str | None:
        if name in self.columns:
            return name
        key = column_key(name)
        found = [own for own in self.columns if column_key(own) == key]
        return found[0] if len(found) == 1 else None

    def need(self, name: str, key: str) -> str:
        if (found := self.find(name)) is None:
            hint = suggest(name, list(self.columns)[:200])
            raise InputError(f"{self.origin} has no column '{name}'. {hint}", key)
        return found

    def fault(self, row: int, column: str, cause: str, key: str) -> InputError:
        return InputError(f"{self.place(row)}, column '{column}': {cause}", key)

    def take(self, rows: Indices) -> "Table":
        if len(rows) == self.rows:
            return self
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        return replace(self, columns=columns, rows=len(rows), place=lambda r: self.place(rows[r]))

    def then(self, other: "Table", optional: Collection[str]) -> "Table":
        """With the rows of a test file below. It may lack the `optional` columns."""
        columns = {}
        for name, own in self.columns.items():
            if other.find(name) is None and name in optional:
                continue
            more = other.columns[other.need(name, "data.test_path")]
            if own.type != more.type:
                own, more = as_text(own), as_text(more)
            columns[name] = pa.chunked_array([*own.chunks, *more.chunks], own.type)

        def place(row: int) -> str:
            return self.place(row) if row < self.rows else other.place(row - self.rows)

        semicolons = self.semicolons or other.semicolons
        return Table(self.origin, columns, self.rows + other.rows, place, semicolons)


def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    return column.cast(pa.string()).fill_null("")


def numbered(origin: str, numbers: Indices | range, unit: str = "row") -> Callable[[int], str]:
    return lambda row: f"{origin}, {unit} {numbers[row]}"


def find_header(head: Sequence[Sequence[Any]], wanted: Collection[str]) -> tuple[int, int]:
    """Which of a file's first rows names the columns, and how many `wanted` names it has."""
    keys = set(map(column_key, wanted))
    filled = [[text for cell in row if (text := str(cell).strip())] for row in head]
    hits = [len(keys & {column_key(cell) for cell in row if len(cell) < 200}) for row in filled]
    # A title or a line of export details is narrower than the table below it.
    usual = np.median([len(row) for row in filled if row][-9:] or [0])
    least = usual - (usual > 3)
    first = next((at for at, row in enumerate(filled) if row and len(row) >= least), 0)
    if not any(hits):
        return first, 0
    best = max(range(len(head)), key=lambda at: (hits[at], len(filled[at]), -at))
    # A value may be spelled as a name is, such as the `y` of a column of `y` and `n`.
    figures = [sum(bool(_FIGURE.fullmatch(cell)) for cell in filled[at]) for at in (first, best)]
    if best > first and hits[best] == 1 and (figures[1] > figures[0] or any(hits[best + 1 :])):
        return first, hits[first]
    return best, hits[best]


def name_columns(origin: str, header: Sequence[Any], row: int) -> list[str]:
    """Tidy names. A column without one has an empty name."""
    names = [tidy(str(cell)) for cell in header]
    given = list(filter(None, names))
    # pandas numbers the columns of an array that it saves.
    if all(map(_FIGURE.fullmatch, given)) and given != list(map(str, range(len(given)))):
        cause = f"{origin}, row {row}: these are numbers. Put a row of column names above them."
        raise InputError(cause, "data.path")
    seen: set[str] = set()
    for name in filter(None, names):
        if column_key(name) in seen:
            raise InputError(
                f"{origin}, row {row}: two columns are called '{name}'. The header must be there, "
                "and give each column a name of its own.",
                "data.path",
            )
        seen.add(column_key(name))
    return names
