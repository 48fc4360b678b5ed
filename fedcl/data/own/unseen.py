"""Rows to predict, read as a run read its own, from the run's record alone."""

import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.catalog import Catalog, Indices
from fedcl.data.encoder import KEY
from fedcl.data.own import images
from fedcl.data.own.content import Content
from fedcl.data.own.formats import read_path
from fedcl.data.own.gaps import settle_missing
from fedcl.data.own.inputs import to_inputs
from fedcl.data.own.loading import under_agreed_defaults
from fedcl.data.own.objects import from_object
from fedcl.data.own.options import FileOptions, Role
from fedcl.data.own.reading import interpret, other_columns
from fedcl.data.own.records import Records, Values
from fedcl.data.own.series import GAP, Series
from fedcl.data.own.terms import Agreement
from fedcl.data.sources.base import Source
from fedcl.data.windows import Windows


@dataclass(frozen=True)
class Unseen:
    """A file's rows, and the model's inputs that were made from them."""

    records: Records
    inputs: Values | Windows
    rows: Indices
    """The row of each input. A window belongs to its last row, and a series' first rows have
    none."""


def read_unseen(source: Source, catalog: Catalog, data: Any, roles: Collection[Role]) -> Unseen:
    """Reads a path or a data frame into the model's inputs, before scaling."""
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
        deep = scale == 1 and not source.binarize
        content = read_path(path, options, wanted, like.shape, labelled=False, key="", deep=deep)
        pictures = path.is_dir() or path.suffix.lower() in images.SUFFIXES
    else:
        content = from_object("the data", data, options)
    if options.length:
        roles = {*roles, "client", "group"}  # They tell the series apart.
    if content.array is not None and (1, *content.array.shape[1:]) == like.shape:
        content = replace(content, array=content.array[:, None])
    if raw and shape and content.array is not None and content.array.ndim == 4:
        like = like.model_copy(update={"shape": content.array.shape[1:]})  # The encoder resizes.
    records = _read_inputs(content, options, like, roles)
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
        return Unseen(records, values, np.arange(len(records)))
    series = Series.of(records)
    for step in series.steps.values():
        if like.step and not 1 / GAP < step / like.step < GAP:
            cause = f"{origin}: its rows are {step:g} apart, and the run's were {like.step:g}"
            raise InputError(cause, "data.time")
    if not len(ends := series.window_ends(options.length, 0)):
        cause = f"{origin} has no {options.length} consecutive rows, which the model needs"
        raise InputError(cause)
    windows = Windows(np.asarray(values), series.order, ends, options.length)
    return Unseen(records, windows, series.order[ends])


def _read_inputs(
    content: Content, options: FileOptions, like: Agreement, roles: Collection[Role]
) -> Records:
    """Rows to predict, with those of the `roles` that they have a column for. None is dropped."""
    table = content.table
    if not table.rows:
        raise InputError(f"{table.origin} has a header and no rows")
    named = {role: table.find(name) for role, name in options.roles().items() if role in roles}
    columns = {role: name for role, name in named.items() if name}
    records = interpret(table, [content.array], columns, options, like, answered=False)
    rule = "refuse" if options.missing == "refuse" else "fill"
    return settle_missing(
        records, {}, options.model_copy(update={"missing": rule}), all_needed=True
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
