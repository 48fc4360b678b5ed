"""A `module:name` that returns a torch or Hugging Face data set, or a data frame."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.core.importing import import_object
from fedcl.core.seeding import seeded
from fedcl.data.flower_datasets import is_federated, splits_of
from fedcl.data.naming import column_key
from fedcl.data.own.content import Content, as_inputs, collect, find_splits
from fedcl.data.own.options import LABELS, FileOptions
from fedcl.data.own.tables import Table, array_column, numbered

_PLACES = ("x", "y", "client", "task")
"""What the values of an item are called, if it is a tuple."""


def read_object(path: Path, options: FileOptions, validation: bool = True) -> Content:
    """Imports a `module:name` and reads what it returns. The module is looked for beside `path`."""
    origin = path.name
    try:
        found = import_object(origin, path.parent)
    except InputError as error:
        raise InputError(error.message) from error
    try:
        # Every process must get the same rows, even from a data set with random transforms.
        with seeded(0):
            data = found() if callable(found) else found
            if is_federated(data):
                data = splits_of(data)
            if isinstance(data, tuple) and len(data) == 2:
                data = dict(zip(("train", "test"), data, strict=True))
            if not (isinstance(data, Mapping) and (names := find_splits(data, validation))):
                return from_object(origin, data, options)
            train = from_object(origin, data[names.pop("train")], options)
            held = {s: from_object(f"{origin}, {n}", data[n], options) for s, n in names.items()}
            return replace(train, test=held.get("test"), validation=held.get("validation"))
    except InputError:
        raise
    except Exception as error:  # The user's own code may raise anything.
        cause = f"{origin} gives no usable data set: {type(error).__name__}: {error}"
        raise InputError(cause) from error


def from_object(origin: str, data: Any, options: FileOptions) -> Content:
    """Reads a data frame, or a data set with a length and items."""
    sha = hashlib.sha256()
    array = None
    if hasattr(data, "__arrow_c_stream__"):
        frame = data.reset_index(drop=True) if hasattr(data, "reset_index") else data
        table = pa.table(frame)
    else:
        table, array = _gather(origin, data, options, sha)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if not (
            pa.types.is_nested(column.type) or isinstance(column.type, pa.FixedShapeTensorType)
        ):
            sha.update(repr((name, column.to_pylist())).encode())
    columns = dict(zip(table.column_names, table.columns, strict=True))
    rows = len(table) if array is None else len(array)
    place = numbered(origin, range(rows), "index")
    named = Table(origin, columns, rows, place).renamed(options.scenario_name)
    return Content(named, sha.hexdigest(), array)


def _gather(
    origin: str, data: Any, options: FileOptions, sha: Any
) -> tuple[pa.Table, NDArray[Any] | None]:
    if not len(data):
        raise InputError(f"{origin} has no rows")
    first = _item(data[0])
    kept = [key for key in first if key not in options.ignore]
    named = map(column_key, options.answers or filter(None, [options.one_label]))
    wanted = set(named) or set(LABELS)
    arrays = [key for key in kept if first[key].ndim and key in (options.features or kept)]
    answers: dict[str, list[NDArray[Any]]] = {
        key: [] for key in kept if first[key].ndim and column_key(key) in wanted and arrays != [key]
    }
    arrays = [key for key in arrays if key not in answers]
    if len(arrays) > 1:
        cause = f"{origin} has several arrays in a row: {', '.join(arrays)}. Name the inputs."
        raise InputError(cause, "data.features")
    scalars: dict[str, list[Any]] = defaultdict(list)

    def rows() -> Iterator[NDArray[Any]]:
        for at in range(len(data)):
            item = _item(data[at])
            for key in first:
                if not first[key].ndim:
                    scalars[key].append(item[key].item())
            for key in (*answers, *arrays):
                if item[key].shape != first[key].shape:
                    raise InputError(
                        f"{origin}, index {at}: '{key}' has the shape {item[key].shape}, and the "
                        f"first has {first[key].shape}. Give all one shape."
                    )
                sha.update(item[key].tobytes())
                if key in answers:
                    answers[key].append(item[key])
                else:
                    yield item[key]

    array = None
    if arrays:
        sample = first[arrays[0]]
        # A list that begins with whole numbers may go on with fractions.
        dtype = np.float64 if sample.dtype == np.int64 else sample.dtype
        array = as_inputs(collect(rows(), (len(data), *sample.shape), dtype), origin)
    else:
        list(rows())
    for key, values in scalars.items():
        if names := _class_names(data, key):
            scalars[key] = [names[value] if value >= 0 else None for value in values]
    columns = {key: array_column(np.stack(values)) for key, values in answers.items()}
    return pa.table(scalars | columns), array


def _item(item: Any) -> dict[str, NDArray[Any]]:
    if not isinstance(item, Mapping):
        item = dict(zip(_PLACES, item if isinstance(item, tuple | list) else [item], strict=False))
    return {
        key: value.numpy(force=True) if isinstance(value, torch.Tensor) else np.asarray(value)
        for key, value in item.items()
    }


def _class_names(data: Any, key: str) -> list[str] | None:
    """Hugging Face keeps them with a feature, and torchvision as `classes`."""
    features = getattr(data, "features", None)
    if isinstance(features, Mapping):
        return getattr(features.get(key), "names", None)
    names = getattr(data, "classes", None)
    return names if key == "y" and isinstance(names, list) else None
