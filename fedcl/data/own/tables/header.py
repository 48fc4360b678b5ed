"""From rows of cells, with whatever people put around them, to a table."""

import logging
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask
from fedcl.data.naming import column_key, tidy
from fedcl.data.own.tables.table import Table, numbered

HEAD = 60
"""How many rows from the top are searched for the header."""
_FIGURE = re.compile(r"[\d\s.,:/+-]+([eE][+-]?\d+)?")
_log = logging.getLogger(__name__)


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


def has_header(
    origin: str, rows: Sequence[Sequence[Any]], at: int, hits: int, given: bool | None
) -> bool:
    """Whether row `at` names the columns. A row of data has numbers, or values that recur below.

    `hits` counts the wanted names in it, and `given` is the user's own answer.
    """
    first = [str(cell).strip() for cell in rows[at]]
    below = [[str(cell).strip() for cell in row] for row in rows[at + 1 :]]
    filled = [(n, cell) for n, cell in enumerate(first) if cell]
    # pandas numbers the columns of an array that it saves.
    if given is not None or [cell for _, cell in filled] == list(map(str, range(len(filled)))):
        return given is not False
    like_data = sum(
        bool(_FIGURE.fullmatch(cell)) or any(row[n : n + 1] == [cell] for row in below)
        for n, cell in filled
    )
    repeated = first in below and hits  # Files that were joined end to end repeat their header.
    if like_data == len(filled) and not repeated:
        _log.warning("%s has no header, so its columns are column1, column2 and so on.", origin)
        return False
    if 2 * like_data >= len(filled) and not hits:
        cause = f"{origin}, row {at + 1} may be a header or a row of data. Set true or false."
        raise InputError(cause, "data.header")
    return True


def numbered_columns(width: int) -> list[str]:
    """The names of the columns of a table that has no header."""
    return [f"column{number + 1}" for number in range(width)]


def name_columns(origin: str, header: Sequence[Any], row: int) -> list[str]:
    """Tidies the header's names, and refuses duplicates. A name may be empty."""
    names = [tidy(str(cell)) for cell in header]
    seen: set[str] = set()
    for name in filter(None, names):
        if column_key(name) in seen:
            raise InputError(
                f"{origin}, row {row}: two columns are called '{name}'. The header must be there, "
                "and give each column a name of its own."
            )
        seen.add(column_key(name))
    return names


def trim(
    origin: str,
    names: Sequence[str],
    columns: Sequence[pa.ChunkedArray],
    numbers: Indices,
    semicolons: bool = False,
) -> Table:
    """Builds the table, without its empty rows and nameless columns."""
    place = numbered(origin, numbers)
    named = {}
    empty = np.ones(len(numbers), dtype=np.bool_)
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        if name:
            named[name] = column
            if empty.any():
                empty &= _is_blank(column)
        elif not (blank := _is_blank(column)).all():
            if at:
                raise InputError(
                    f"{place(int(blank.argmin()))}: column {at + 1} has a value, and no name in "
                    "the header. Name it, or put a value that has a separator in quotes."
                )
            _log.warning("%s: the first column has no name, so it is left out.", origin)
    return Table(origin, named, len(numbers), place, semicolons).take(np.flatnonzero(~empty))


def _is_blank(column: pa.ChunkedArray) -> Mask:
    if pa.types.is_string(column.type):
        blank = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(fill_value=True)
    else:
        blank = pc.is_null(column, nan_is_null=True)
    return np.asarray(blank, dtype=np.bool_)
