"""Which of a file's columns look like its label, its client and its task."""

from collections.abc import Iterable

import pyarrow as pa

from fedcl.data.naming import column_key
from fedcl.data.own.dates import is_date
from fedcl.data.own.formats import read_path
from fedcl.data.own.options import FileOptions, Role
from fedcl.data.own.tables import Table, as_text

_NAMES: dict[Role, tuple[str, ...]] = {
    "label": (
        "label", "y", "target", "class", "outcome", "diagnosis", "fault", "condition", "status",
    ),
    "client": (
        "client", "site", "hospital", "clinic", "centre", "center", "plant", "factory", "station",
        "branch", "store", "location", "device", "user", "subject", "writer",
    ),
    "task": ("task", "period", "month", "week", "quarter", "date", "timestamp", "year", "phase"),
}  # fmt: skip
_MOST_CLASSES = 200


def guess_columns(options: FileOptions) -> tuple[dict[Role, str], list[str]]:
    """The roles, of which those in `options` stay as they are, and the names of all columns."""
    roles = options.roles()
    wanted = [*roles.values(), *(name for role in _NAMES for name in _spellings(role))]
    if options.path.is_dir():
        # Any level will do to read it, and the levels are then known.
        options = options.model_copy(update={"label": "folder1", "image_size": (1, 1)})
    content = read_path(options.path, options, wanted)
    table = content.table

    def free() -> list[str]:
        taken = {table.find(name) for name in (*roles.values(), *options.ignore)}
        return [name for name in table.columns if name not in taken]

    def choose(role: Role, names: Iterable[str | None]) -> None:
        if role not in roles and (name := next((n for n in names if n in free()), None)):
            roles[role] = name

    if options.path.is_dir():
        choose("label", reversed(table.columns))
        choose("client", table.columns)
        choose("task", table.columns)
    for role in _NAMES:
        found = filter(None, map(table.find, _spellings(role)))
        choose(role, (name for name in found if role == "label" or _distinct(table, name) > 1))
    choose("task", (name for name in free() if _holds_dates(table, name)))
    choose(
        "label",
        (
            n
            for n in reversed(free())
            if 1 < _distinct(table, n) <= min(_MOST_CLASSES, table.rows // 2)
        ),
    )
    return roles, list(table.columns)


def _spellings(role: Role) -> list[str]:
    return [column_key(f"{name} {end}") for name in _NAMES[role] for end in ("", "id", "name")]


def _distinct(table: Table, name: str) -> int:
    column = table.columns[name]
    return 0 if pa.types.is_nested(column.type) else len(column.unique())


def _holds_dates(table: Table, name: str) -> bool:
    column = table.columns[name][:20]
    if not (pa.types.is_temporal(column.type) or "string" in str(column.type)):
        return False
    values = [text.strip() for text in as_text(column).to_pylist() if text.strip()]
    return bool(values) and all(map(is_date, values))
