"""Rows to predict or to score, read and checked as a run read its own, from its record alone."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.catalog import Catalog, Indices
from fedcl.data.encoder import KEY
from fedcl.data.examples import Targets
from fedcl.data.naming import column_key
from fedcl.data.own import images
from fedcl.data.own.content import Content
from fedcl.data.own.formats import read_path
from fedcl.data.own.gaps import settle_missing
from fedcl.data.own.groups import recode
from fedcl.data.own.inputs import to_inputs, to_targets
from fedcl.data.own.loading import under_agreed_defaults
from fedcl.data.own.marks import NINES
from fedcl.data.own.objects import from_object
from fedcl.data.own.options import LABELS, FileOptions, Role
from fedcl.data.own.reading import interpret, other_columns
from fedcl.data.own.records import Records, Values
from fedcl.data.own.scale import check_scale
from fedcl.data.own.series import GAP, Series
from fedcl.data.own.tables import Table
from fedcl.data.own.terms import Agreement
from fedcl.data.sources.base import Source
from fedcl.data.windows import Windows

_FARTHEST_NINES = 6
"""How many standard deviations from the run's mean a number such as 999 may lie as a real value."""


@dataclass(frozen=True)
class Unseen:
    """A file's rows, and the model's inputs that were made from them."""

    records: Records
    inputs: Values | Windows
    rows: Indices
    """The row of each input. A window belongs to its last row, and a series' first rows have
    none. Among answered rows it belongs to the row that holds its answer."""
    targets: Targets | None
    """By row, for answered rows that have no single label."""


def read_unseen(
    source: Source,
    catalog: Catalog,
    data: Any,
    roles: Collection[Role],
    *,
    answered: bool = False,
    client: str | None = None,
) -> Unseen:
    """Reads a path or a data frame into the model's inputs, before scaling.

    Rows that are `answered` must have their label or their targets. If the model has the client
    among its inputs, a `client` that is given takes the place of each row's own.
    """
    encoder = source.encoder
    raw = catalog.record.get("encoded")
    if encoder:
        encoder.check_recorded(catalog.record["files"].get(KEY))
    scale = (raw or catalog.record["scaling"])["divisor"]
    shape = tuple(raw["shape"]) if raw else catalog.input_shape
    if isinstance(source, FileOptions):
        like = Agreement.read(catalog.record.get("agreement"), "data.json")
        options = under_agreed_defaults(source, like)
    elif shape:
        options = FileOptions(path=Path())
        like = _of_named_data(shape, ())
    else:  # Named data of text. Its rows are read from a column that is called `text`.
        options = FileOptions(path=Path(), text="text", encoder=encoder)
        like = _of_named_data((), tuple(f"text[{n}]" for n in range(catalog.input_shape[0])))
    pictures = False
    if isinstance(data, str | os.PathLike):
        path = Path(data).expanduser()
        wanted = [*like.features, *other_columns(options)]
        wanted += [name for role, name in options.roles().items() if role in roles]
        if answered:
            wanted += options.answers or ([options.one_label] if options.one_label else LABELS)
        deep = scale == 1 and not source.binarize
        content = read_path(path, options, wanted, like.shape, labelled=answered, key="", deep=deep)
        pictures = path.is_dir() or path.suffix.lower() in images.SUFFIXES
    else:
        content = from_object("the data", data, options)
    if options.length:
        roles = {*roles, "client", "group"}  # They tell the series apart.
    if content.array is not None and (1, *content.array.shape[1:]) == like.shape:
        content = replace(content, array=content.array[:, None])
    if raw and shape and content.array is not None and content.array.ndim == 4:
        like = like.model_copy(update={"shape": content.array.shape[1:]})  # The encoder resizes.
    client_input = _client_input(options, like)
    if client_input:
        content = replace(content, table=_with_client(content.table, client_input, client))
    records = _read_inputs(content, options, like, roles, answered)
    if client_input:
        _refuse_strangers(records, client_input, like)
    _check_as_training_does(records, options, like)
    values = to_inputs(records, like) if like.features else records.values
    origin = content.table.origin
    if source.binarize and not options.binarize:
        values = values[np.arange(len(values))]
        if pictures:
            values = (values > 127).view(np.uint8)
        elif not np.isin(values, (0, 1)).all():
            raise InputError(f"{origin}: the model takes zeros and ones, and these are not")
    elif pictures and records.full_scale != scale:
        values = values[np.arange(len(values))] * (scale / records.full_scale)
    elif scale == 255 and records.full_scale != scale:
        raise InputError(f"{origin}: the model takes uint8 pixels, and these are {values.dtype}")
    elif scale != 1 and records.full_scale == 1 and content.array is not None:
        # Pixels of another depth, such as the digits' 0 to 16, may also be floats from 0 to 1.
        values = values[np.arange(len(values))]
        if values.dtype.kind == "f" and values.max() <= 1:
            values = values * scale
    if encoder and raw and shape:
        values = encoder.encode_images(values, np.arange(len(values)), scale, keep=False)
    if not options.length:
        return Unseen(records, values, np.arange(len(records)), to_targets(records, np.s_[:], like))
    return _windows(records, np.asarray(values), options, like, origin, answered=answered)


def _client_input(options: FileOptions, like: Agreement) -> str | None:
    """The input column that names each row's client, if there is one."""
    key = column_key(options.client or "")
    return next((name for name in like.categories if column_key(name) == key), None)


def _with_client(table: Table, column: str, client: str | None) -> Table:
    found = table.find(column)
    if client is not None:
        return table.with_constant(found or column, client)
    if found is None:
        raise InputError(
            f"{table.origin} has no column '{column}', and the model must know each row's client. "
            "Add the column, or name the client with --client."
        )
    return table


def _refuse_strangers(records: Records, column: str, like: Agreement) -> None:
    """The model knows no level for a client that it has not met."""
    known = like.categories[column]
    [clients] = (
        g for name, g in records.categories.items() if column_key(name) == column_key(column)
    )
    for row in np.flatnonzero(recode(clients, known) < 0)[:1]:
        name = clients.names[clients.codes[row]] if clients.codes[row] >= 0 else ""
        raise InputError(
            f"{records.place(row)}: the model has not learned the level of client {name!r:.40}. "
            f"To answer as for another, name that with --client. {suggest(name, known[:50])}"
        )


def _windows(
    records: Records,
    values: NDArray[Any],
    options: FileOptions,
    like: Agreement,
    origin: str,
    *,
    answered: bool,
) -> Unseen:
    length = options.length or 1
    horizon = options.horizon if answered else 0
    timed = np.arange(len(records))
    if records.time is not None:
        timed = np.flatnonzero(~np.isnan(records.time))
    series = Series.of(records.take(timed), like.closed)
    for step in series.steps.values():
        if like.step and not 1 / GAP < step / like.step < GAP:
            cause = f"{origin}: its rows are {step:g} apart, and the run's were {like.step:g}"
            raise InputError(cause, "data.time")
    order = timed[series.order]
    ends = series.window_ends(length, horizon)
    if records.targets is not None:
        ends = ends[~np.isnan(records.targets.sum(1))[order[ends + horizon]]]
    if not len(ends):
        cause = f"{origin} has no {length + horizon} consecutive rows, which the model needs"
        raise InputError(cause)
    windows = Windows(values, order, ends, length)
    return Unseen(records, windows, order[ends + horizon], to_targets(records, np.s_[:], like))


def _read_inputs(
    content: Content, options: FileOptions, like: Agreement, roles: Collection[Role], answered: bool
) -> Records:
    """The rows, with those of the `roles` that they have a column for.

    A row to predict is never dropped. An answered row is dropped where training would drop it.
    """
    table = content.table
    if not table.rows:
        raise InputError(f"{table.origin} has a header and no rows")
    named = {role: table.find(name) for role, name in options.roles().items() if role in roles}
    columns = {role: name for role, name in named.items() if name}
    answers: dict[Role, str] = {}
    if answered and not options.answers and (like.labels or not options.has_tokens):
        answers = {"label": _label_column(content, options)}
    # Only a series needs its times, and nothing is split or cut into tasks here.
    unsplit: dict[str, Any] = {} if "task" in columns else {"period": "none"}
    if not options.length:
        unsplit |= {"split": "random", "time": None}
    reading = options.model_copy(update=unsplit)
    records = interpret(table, [content.array], answers | columns, reading, like, answered=answered)
    if answered:
        return settle_missing(records, answers, options, all_needed=options.missing != "drop")
    if options.missing != "drop":
        return settle_missing(records, {}, options, all_needed=True)
    return _filled(records, options.model_copy(update={"missing": "fill"}))


def _filled(records: Records, options: FileOptions) -> Records:
    """Under `missing: drop`, a row without its time stays, as a row that gets no window."""
    if records.time is None:
        return settle_missing(records, {}, options, all_needed=True)
    timed = np.flatnonzero(~np.isnan(records.time))
    settled = settle_missing(records.take(timed), {}, options, all_needed=True)
    np.asarray(records.values)[timed] = settled.values
    return records


def _label_column(content: Content, options: FileOptions) -> str:
    table = content.table
    name = options.one_label or content.label or next(filter(table.find, LABELS), None)
    if name is None:
        hint = suggest("", list(table.columns)[:50])
        raise InputError(f"which column of {table.origin} holds the labels? {hint}", "data.label")
    return table.need(name, "data.label")


def _check_as_training_does(records: Records, options: FileOptions, like: Agreement) -> None:
    if options.missing_values is None:
        _refuse_lone_marks(records, like)
    if options.scale == "check" and (like.mean or like.target_mean):
        check_scale(records, np.zeros(len(records), np.int64), like)


def _refuse_lone_marks(records: Records, like: Agreement) -> None:
    """A few rows cannot show that -999 is far from all other values, but the run's scale can."""
    places = {column_key(name): at for at, name in enumerate(records.numeric)}
    for name, mean, std in zip(like.numeric, like.mean, like.std, strict=False):
        values = np.asarray(records.values)[:, places[column_key(name)]]
        far = np.abs(values - mean) > _FARTHEST_NINES * std
        # Amounts vary so much that a mark lies near their mean, but none of them is negative.
        far |= (
            (values <= -99) & (mean > 0) & (np.nanmin(values, initial=0, where=values > -99) == 0)
        )
        extremes = (values[far].min(), values[far].max()) if far.any() else ()
        for mark in filter(NINES.fullmatch, (f"{value:.15g}" for value in extremes)):
            raise InputError(
                f"{records.place(int((values == float(mark)).argmax()))}, column '{name}': {mark} "
                "is far from the values that the model was trained on, so it may mean 'missing'. "
                f"If so, set data.missing_values to [{mark}]. If it is a real value, set that to "
                "[].",
                "data.missing_values",
            )


def _of_named_data(shape: tuple[int, ...], features: tuple[str, ...]) -> Agreement:
    return Agreement(
        shape=shape,
        full_scale=1,
        binary=False,
        features=features,
        categories={},
        period=None,
        files={},
        labels=(),
        clients=(),
        tasks=(),
        mean=(),
        std=(),
        defaults=2,
    )
