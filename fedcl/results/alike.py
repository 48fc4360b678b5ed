"""Finds the clients whose rows in a table are the same, so that one can stand for them all.

Where clients are very many, each has few rows to be scored on, and so most records are repeats.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from fedcl.core.randomness import scrambled
from fedcl.results.tables import KINDS, LENGTHS, read_rows, unguard

T = TypeVar("T")
LARGE_BYTES = 1 << 20
"""In a smaller table each client stands for itself."""


class AlikeClients:
    """Groups of the clients in a table. The first client of each group stands for it."""

    def __init__(self, folder: Path, table: str) -> None:
        self._folder = folder
        self._table = table
        self.names: list[str] = []
        """All clients in the order of their first rows, or none if the table is not grouped."""
        self._owners = self._firsts = np.zeros(0, np.int64)
        self._counts: dict[str, int] = {}
        path = folder / f"{table}.csv"
        is_whole = not (folder / LENGTHS).exists()
        if is_whole and path.is_file() and path.stat().st_size > LARGE_BYTES:
            self._group(path)

    def rows(self, *columns: str, apart: Collection[str] = ()) -> Iterator[list[Any]]:
        """As `read_rows`, for the clients that stand for a group. Those `apart` stand alone."""
        if not self.names:
            return read_rows(self._folder, self._table, *columns)
        alone = np.fromiter(map(set(apart).__contains__, self.names), bool, len(self.names))
        groups = np.where(alone, -1 - np.arange(len(alone)), self._firsts)
        _, firsts, group, counts = np.unique(
            groups, return_index=True, return_inverse=True, return_counts=True
        )
        self._firsts = firsts[group]
        self._counts = dict(zip((self.names[c] for c in firsts), counts.tolist(), strict=True))
        wanted = self._firsts[self._owners] == self._owners
        return read_rows(self._folder, self._table, *columns, only=wanted.tolist())

    def count(self, client: str) -> int:
        """How many clients this one of `rows` stands for."""
        return self._counts.get(client, 1)

    def each(self, values: Mapping[str, T]) -> Iterator[tuple[str, T]]:
        """Every client whose group is in `values`, with that group's value."""
        if not self.names:
            return iter(values.items())
        firsts = map(self.names.__getitem__, self._firsts.tolist())
        pairs = zip(self.names, firsts, strict=True)
        return ((name, values[first]) for name, first in pairs if first in values)

    def _group(self, path: Path) -> None:
        import pyarrow as pa
        from pyarrow import csv

        as_text = csv.ConvertOptions(column_types=dict.fromkeys(KINDS[self._table], pa.string()))
        try:
            cells = csv.read_csv(path, None, csv.ParseOptions(newlines_in_values=True), as_text)
            clients = cells["client"].combine_chunks().dictionary_encode()
        except (pa.ArrowException, KeyError):  # `read_rows` will say where it is damaged.
            return
        hashes = np.zeros(len(cells), np.int64)
        for column in cells.drop_columns("client").columns:
            hashes = scrambled(hashes + 1 + _codes(column.combine_chunks().dictionary_encode()))
        # The order of a client's rows follows from their cells, so a sum of hashes will do.
        self._owners = _codes(clients)
        totals = np.zeros(len(clients.dictionary), np.int64)
        np.add.at(totals, self._owners, hashes)
        self._firsts = np.unique(totals, return_inverse=True)[1]
        del cells
        pa.default_memory_pool().release_unused()
        self.names = list(map(unguard, clients.dictionary.to_pylist()))


def _codes(cells: Any) -> NDArray[np.int64]:
    """The codes of an Arrow dictionary array, whose own `to_numpy` would import pandas."""
    return cast(NDArray[np.int64], np.from_dlpack(cells.indices))
