"""From a user's files to records: the named columns, and the rule for missing values."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.examples import Grouping
from fedcl.data.mapped import Mapped
from fedcl.data.naming import fold, tidy
from fedcl.data.own import groups
from fedcl.data.own.features import read_features
from fedcl.data.own.formats import read_path
from fedcl.data.own.gaps import settle_missing
from fedcl.data.own.options import FileOptions, Role
from fedcl.data.own.records import Records, Values
from fedcl.data.own.tables import Table
from fedcl.data.own.terms import Agreement

LABELS = ("label", "y")
_log = logging.getLogger(__name__)


def read_records(options: FileOptions, like: Agreement | None, site: str | None) -> Records:
    """Reads the training and test files. `like` fixes the columns, and a `site` gets only its
    rows."""
    named = options.roles()
    wanted = [*named.values(), *(() if options.label else LABELS), *(options.features or ())]
    content = read_path(options.path, options, wanted, like.shape or None if like else None)
    files, test = {options.path.name: content.sha}, content.test
    if options.test_path is not None:
        shape = None if content.array is None else content.array.shape[1:]
        test = read_path(options.test_path, options, wanted, shape, key="data.test_path")
        if test.sha == content.sha:
            _log.warning(
                "%s is the training data again, so scores will flatter.", options.test_path
            )
    table, arrays = _with_site(content.table, options, site), [content.array]
    if not table.rows:
        raise InputError(f"{table.origin} has a header and no rows", "data.path")
    label = options.label or content.label or next(filter(table.find, LABELS), None)
    named = {"label": label, **named} if label else named
    columns = {role: table.need(name, f"data.{role}") for role, name in named.items()}
    if label and columns["label"] in map(table.find, options.features or ()):
        raise InputError(f"'{label}' is the label, so it cannot be an input too", "data.features")
    given_test = None
    if test is not None:
        name = (options.test_path or options.path).name
        files[f"{name} (test)" if name in files else name] = test.sha
        needed = [*columns.values(), *map(table.find, options.features or ())]
        optional = {table.find(name) for name in options.ignore}
        if options.features or content.array is not None:
            optional = set(table.columns)
        given_test = np.arange(table.rows + test.table.rows) >= table.rows
        more = _with_site(test.table, options, site)
        table = table.then(more, {name for name in optional if name and name not in needed})
        options = options.model_copy(update={"ignore": tuple(filter(table.find, options.ignore))})
        arrays.append(test.array)
    records = replace(interpret(table, arrays, columns, options, like), files=files)
    records = replace(records, given_test=given_test)
    if site is not None:
        records = records.take(_own_rows(records, site, table.origin, options))
    if not label and not all(np.isin(block, (0, 1)).all() for _, block in records.blocks()):
        hint = suggest("", list(table.columns)[:50])
        raise InputError(f"which column of {table.origin} is to be predicted? {hint}", "data.label")
    return settle_missing(records, columns, options)


def interpret(
    table: Table,
    arrays: list[NDArray[Any] | None],
    columns: dict[Role, str],
    options: FileOptions,
    like: Agreement | None,
) -> Records:
    """Turns a table, and any input arrays beside it, into inputs, labels, clients and tasks."""
    roles: dict[Role, Grouping] = {}
    period = None
    if options.period != "none":
        period = options.period or (like.period if like else None)
    for role, name in columns.items():
        table.flat(name, f"data.{role}")
        if role == "task":
            roles[role], period = groups.read_tasks(table, name, options, period)
        else:
            read = groups.read_labels if role == "label" else groups.read_names
            roles[role] = read(table, name, options)
    values: Values
    names: tuple[str, ...] = ()
    categories: dict[str, Grouping] = {}
    if all(array is None for array in arrays) and not (like and like.shape):
        found = read_features(table, columns.values(), options, like)
        values, names, categories = found.values, found.names, found.categories
        if not names:
            raise InputError(f"{table.origin} has no column to learn from", "data.features")
    else:
        values = _join(arrays, table.origin, like)
    scale = 255 if values.dtype == np.uint8 and len(values.shape) > 2 else 1
    if options.binarize:
        if isinstance(values, Mapped):
            raise InputError(f"{table.origin} is too large. Save it binarised.", "data.binarize")
        values, scale = (values > scale / 2).view(np.uint8), 1
    return Records(values, scale, names, categories, roles, period, None, {}, table.place)


def _join(arrays: list[NDArray[Any] | None], origin: str, like: Agreement | None) -> Values:
    parts = tuple(array for array in arrays if array is not None)
    shapes = [part.shape[1:] for part in parts] + ([like.shape] if like else [])
    pixels = {part.dtype == np.uint8 and part.ndim > 2 for part in parts}
    if len(parts) < len(arrays) or len(set(shapes)) > 1 or len(pixels) > 1:
        found = " and ".join(f"{p.dtype} of shape {p.shape[1:]}" for p in parts) or "a table"
        needed = "be alike"
        if like:
            needed = f"have the shape {like.shape}" if like.shape else "be a table"
        raise InputError(
            f"{origin}: the rows must {needed}, and are {found}",
            "data.path" if like else "data.test_path",
        )
    dtype = np.result_type(*parts).newbyteorder("=")
    # torch lacks most operations on the wider unsigned types, and has no long double.
    if (dtype.kind == "u" and dtype.itemsize > 1) or dtype.itemsize > 8:
        dtype = np.dtype(np.float64)
    if any(isinstance(part, np.memmap) for part in parts):
        return Mapped(parts, np.arange(sum(map(len, parts))), dtype)
    return np.ascontiguousarray(np.concatenate(parts) if len(parts) > 1 else parts[0], dtype)


def _with_site(table: Table, options: FileOptions, site: str | None) -> Table:
    """A site's own file need not say in each row whose it is."""
    if site is None or options.client is None or table.find(options.client):
        return table
    column = pa.chunked_array([pa.repeat(site, table.rows)])
    return replace(table, columns=table.columns | {options.client: column})


def _own_rows(records: Records, site: str, origin: str, options: FileOptions) -> NDArray[np.int64]:
    clients = records.role("client")
    name = fold(tidy(site)) if options.match_case is False else tidy(site)
    if name != site:
        raise InputError(f"this client must join as '{name}', not as '{site}'", "data.client")
    if site not in clients.names:
        hint = suggest(site, clients.names[:50])
        raise InputError(f"{origin} has no rows of client '{site}'. {hint}", "data.client")
    return np.flatnonzero(np.isin(clients.codes, (clients.names.index(site), -1)))
