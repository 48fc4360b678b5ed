"""A file of the stretches in which clients are online."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.naming import tidy
from fedcl.data.own.tables import Table, as_text, read_table
from fedcl.network import parse_duration

_COLUMNS = ("client", "start_s", "end_s")
_KEY = "clients.availability.path"


def read_trace(path: Path, clients: Sequence[int | str]) -> list[NDArray[Any]]:
    """Each stretch's place in `clients`, its start and its end."""
    try:
        table = read_table(path, _COLUMNS)
        who, start, end = map(table.need, _COLUMNS)
        if not table.rows:
            raise InputError(f"{table.origin} has a header and no rows")
        owners = _owners(table, who, clients)
        starts = _times(table, start)
        ends = _times(table, end)
        for row in np.flatnonzero(ends <= starts)[:1]:
            raise table.fault(row, end, f"it must be after '{start}'")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", _KEY) from None
    except InputError as error:
        raise InputError(error.message, _KEY) from None
    return [owners, starts, ends]


def _cells(table: Table, column: str) -> list[str]:
    return [tidy(cell) for cell in as_text(table.flat(column)).to_pylist()]


def _owners(table: Table, column: str, clients: Sequence[int | str]) -> NDArray[np.int64]:
    known = {str(name): client for client, name in enumerate(clients)}
    names = _cells(table, column)
    for row, name in enumerate(names):
        if name not in known:
            hint = suggest(name, list(known)[:50])
            raise table.fault(row, column, f"there is no client {name!r}. {hint}")
    return np.array([known[name] for name in names])


def _times(table: Table, column: str) -> NDArray[np.float64]:
    if pa.types.is_temporal(kind := table.columns[column].type):
        # As text, a duration is a bare count of its unit, which would pass for seconds.
        raise table.fault(0, column, f"it holds {kind}. Save it as a number of seconds.")
    cells = _cells(table, column)
    times = np.empty(table.rows)
    # A point may mark thousands where a comma may mark decimals, as in 1.234,5.
    marks = ",." if table.semicolons or "," in "".join(cells) else ","
    doubtful = re.compile(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}(?![\d.,eE])")
    for row, cell in enumerate(cells):
        if found := doubtful.match(cell):
            whole = re.sub("[.,]", "", found[0])
            cause = f"'{cell}' could be thousands or decimals. Write {whole} or {found[0]}0"
            raise table.fault(row, column, cause)
        try:
            times[row] = parse_duration(re.sub(r"^(\d+),(\d+)(?![\d.,])", r"\1.\2", cell))
        except InputError as error:
            raise table.fault(row, column, error.message) from None
    return times
