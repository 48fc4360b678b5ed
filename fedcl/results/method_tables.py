"""The tables that methods write of themselves, and the list that tells them from a user's files."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from fedcl.core.formats import read_json
from fedcl.results.folder import METHOD_TABLES, WRITTEN, RunFolder

_TAKEN = {*WRITTEN, "events.csv"}


def write_method_tables(folder: RunFolder, tables: Mapping[str, Sequence[dict[str, Any]]]) -> None:
    """Write the tables that have rows, in place of those that methods wrote here before."""
    files = {_file_name(name): rows for name, rows in tables.items() if rows}
    for stale in set(method_tables(folder.path)).difference(files):
        folder.remove(stale)
    if not files:
        folder.remove(METHOD_TABLES)
        return
    folder.write_json(METHOD_TABLES, {"files": sorted(files)})
    for file, rows in files.items():
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = ([_cell(row.get(column)) for column in columns] for row in rows)
        folder.write_table(file, columns, cells)


def method_tables(run: Path) -> list[str]:
    """The names of the files in which a run's methods have written their tables."""
    if not (run / METHOD_TABLES).is_file():
        return []
    listed = read_json(run / METHOD_TABLES).get("files", ())
    return sorted(file.name for file in run.glob("*.csv") if file.name in listed)


def _file_name(table: str) -> str:
    """A method's table never replaces one of the run's own, and its name is never a path."""
    file = f"{quote(table, safe='')}.csv"
    return f"method-{file}" if file.lower() in _TAKEN else file


def _cell(value: Any) -> Any:
    return value.item() if getattr(value, "ndim", None) == 0 else value
