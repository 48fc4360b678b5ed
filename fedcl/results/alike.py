"""Finds the clients whose rows in a table are the same, so that one can stand for them all.

Where clients are very many, each has few rows to be scored on, and so most records are repeats.
"""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedcl.core.randomness import scrambled
from fedcl.results.columns import Column, is_large, read_columns

T = TypeVar("T")
FEW_CLIENTS = 20
"""Among so few, and in a small table, each client stands for itself."""


class AlikeClients:
    """Groups of the clients in a table. The first client of each group stands for it."""

    def __init__(self, folder: Path, table: str) -> None:
        self._columns = read_columns(folder, table)
        self.names: list[str] = []
        """All clients in the order of their first rows, or none if the table is not grouped."""
        self._firsts = np.zeros(0, np.int64)
        self._counts: dict[str, int] = {}
        if is_large(folder, table) and len(self._columns["client"].values) > FEW_CLIENTS:
            self._group()

    def columns(self, apart: Collection[str] = ()) -> dict[str, Column]:
        """The table's rows of the clients that stand for a group. Those `apart` stand alone."""
        if not self.names:
            return self._columns
        alone = np.fromiter(map(set(apart).__contains__, self.names), bool, len(self.names))
        groups = np.where(alone, -1 - np.arange(len(alone)), self._firsts)
        _, firsts, group, counts = np.unique(
            groups, return_index=True, return_inverse=True, return_counts=True
        )
        self._firsts = firsts[group]
        self._counts = dict(zip((self.names[c] for c in firsts), counts.tolist(), strict=True))
        owners = self._columns["client"].codes
        wanted = np.flatnonzero(self._firsts[owners] == owners)
        return {name: column[wanted] for name, column in self._columns.items()}

    def rows(self, *names: str, apart: Collection[str] = ()) -> Iterator[tuple[Any, ...]]:
        """Some of those `columns`, one row at a time."""
        columns = self.columns(apart)
        return zip(*(columns[name].tolist() for name in names), strict=True)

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

    def _group(self) -> None:
        clients = self._columns["client"]
        hashes = np.zeros(len(clients.codes), np.int64)
        for name, column in self._columns.items():
            if name != "client":
                hashes = scrambled(hashes + 1 + column.codes)
        # The order of a client's rows follows from their cells, so a sum of hashes will do.
        totals = np.zeros(len(clients.values), np.int64)
        np.add.at(totals, clients.codes, hashes)
        self._firsts = np.unique(totals, return_inverse=True)[1]
        self.names = clients.values.tolist()
