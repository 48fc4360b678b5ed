"""Reads a table by column. `evaluations.csv` grows with the square of the tasks, and its cells
repeat, so each distinct cell is parsed once."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedcl.results.tables import KINDS, parser, read_rows, table_file

LARGE_BYTES = 1 << 20
"""A smaller table is read sooner than Arrow is imported."""


@dataclass(frozen=True)
class Column:
    """A column's distinct `values`, and for each row the place of its own among them."""

    codes: NDArray[np.int32]
    values: NDArray[np.object_]

    @classmethod
    def of(cls, cells: list[Any]) -> Self:
        """The column with these cells. Its values are in the order in which they first occur."""
        places = {cell: place for place, cell in enumerate(dict.fromkeys(cells))}
        codes = np.fromiter(map(places.__getitem__, cells), np.int32, len(cells))
        return cls(codes, np.array(list(places), object))

    def __getitem__(self, rows: NDArray[Any]) -> "Column":
        return Column(self.codes[rows], self.values)

    def tolist(self) -> list[Any]:
        """The cells, as `read_rows` gives them."""
        cells: list[Any] = self.values[self.codes].tolist()
        return cells

    def integers(self) -> NDArray[np.int64]:
        """The cells of a column of whole numbers."""
        return self.values.astype(np.int64)[self.codes]

    def is_among(self, wanted: set[Any]) -> NDArray[np.bool_]:
        """Which rows have one of these values."""
        return np.array([value in wanted for value in self.values], bool)[self.codes]


def is_large(folder: Path, table: str) -> bool:
    """Whether a table is there, and larger than `LARGE_BYTES`."""
    path, length = table_file(folder, table)
    return path.is_file() and (length or path.stat().st_size) > LARGE_BYTES


def read_columns(folder: Path, table: str) -> dict[str, Column]:
    """All of a table's columns, by name. Raises InputError if it is damaged."""
    if is_large(folder, table) and (columns := _read_with_arrow(folder, table)):
        return columns
    rows = list(read_rows(folder, table, *KINDS[table]))
    return {name: Column.of([row[at] for row in rows]) for at, name in enumerate(KINDS[table])}


def run_starts(*keys: NDArray[Any]) -> NDArray[np.bool_]:
    """Which rows differ from the row before in any of these keys. The first row does."""
    starts = np.ones(len(keys[0]), bool)
    starts[1:] = np.logical_or.reduce([key[1:] != key[:-1] for key in keys])
    return starts


def _read_with_arrow(folder: Path, table: str) -> dict[str, Column] | None:
    """None if the table is damaged. `read_rows` then says where."""
    import pyarrow as pa
    from pyarrow import csv

    path, length = table_file(folder, table)
    kinds = KINDS[table]
    coded = dict.fromkeys(kinds, pa.dictionary(pa.int32(), pa.string()))
    columns = None
    with suppress(pa.ArrowException, OSError, KeyError, ValueError), pa.OSFile(str(path)) as file:
        cells = csv.read_csv(
            file.get_stream(0, length or file.size()),
            parse_options=csv.ParseOptions(newlines_in_values=True),
            convert_options=csv.ConvertOptions(column_types=coded),
        )
        columns = {name: _column(cells[name], kind) for name, kind in kinds.items()}
        del cells
    pa.default_memory_pool().release_unused()
    return columns


def _column(chunks: Any, kind: type) -> Column:
    cells = chunks.combine_chunks()
    values = list(map(parser(kind), cells.dictionary.to_pylist()))
    # Arrow's own `to_numpy` would import pandas.
    return Column(np.from_dlpack(cells.indices).astype(np.int32), np.array(values, object))
