"""From a user's files to records: the named columns, and the rule for missing values."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcl.core.errors import InputError, suggest
from fedcl.data.examples import Grouping
from fedcl.data.mapped import Mapped
from fedcl.data.naming import column_key, fold, tidy
from fedcl.data.own import groups
from fedcl.data.own.answers import (
    Answers,
    check_durations,
    read_arrays,
    settle_answers,
    with_one_hot_as_classes,
)
from fedcl.data.own.features import read_features
from fedcl.data.own.formats import read_path
from fedcl.data.own.gaps import settle_missing
from fedcl.data.own.masks import read_masks
from fedcl.data.own.options import FILE, LABELS, FileOptions, Role
from fedcl.data.own.records import Records, Values
from fedcl.data.own.tables import Table, as_text
from fedcl.data.own.terms import ORDERING, Agreement
from fedcl.data.own.timing import read_timing

_log = logging.getLogger(__name__)


def read_records(options: FileOptions, like: Agreement | None, site: str | None) -> Records:
    """Reads the training and test files. `like` fixes the columns, and a `site` gets only its
    rows."""
    if like is not None and like.features:  # Whatever other columns the files have gained.
        columns_of_files = [n for n in like.features if not options.is_text_feature(n)]
        options = options.model_copy(update={"features": tuple(columns_of_files)})
    named = options.roles()
    newer = like is None or like.defaults > 1
    answers = options.answers or (() if options.label else LABELS)
    wanted = [*named.values(), *answers, *other_columns(options), *(options.features or ())]
    shape = like.shape or None if like else None
    deep = None if like is None else like.full_scale == 1 and not options.binarize
    content = read_path(options.path, options, wanted, shape, val_folder=newer, deep=deep)
    files = {options.path.name: content.sha}
    test = content.test
    if options.test_path is not None:
        shape = None if content.array is None else content.array.shape[1:]
        deep = None if content.array is None else content.array.dtype.kind == "f"
        test = read_path(options.test_path, options, wanted, shape, key="data.test_path", deep=deep)
        if test.sha == content.sha:
            _log.warning(
                "%s is the training data again, so scores will flatter.", options.test_path
            )
    table = _with_site(content.table, options, site)
    if not table.rows:
        raise InputError(f"{table.origin} has a header and no rows", "data.path")
    usual = (name for name in LABELS if table.find(name) and name not in options.ignore)
    label = options.one_label or content.label or next(usual, None)
    label = None if options.answers else label
    named = {"label": label, **named} if label else named
    columns = {role: table.need(name, f"data.{role}") for role, name in named.items()}
    never_inputs: list[str] = []
    if label:
        never_inputs = [label]
    elif not options.horizon:
        never_inputs = list(options.answers)
    for name in never_inputs:
        if table.need(name, options.answers_key) in map(table.find, options.features or ()):
            raise InputError(
                f"'{name}' is predicted, so it cannot be an input too", "data.features"
            )
    held = {"test": test, "validation": content.validation}
    parts = {split: part for split, part in held.items() if part is not None}
    given: dict[str, Any] = {}
    if parts:
        for split, part in parts.items():
            name = ((split == "test" and options.test_path) or options.path).name
            files[f"{name} ({split})" if name in files else name] = part.sha
        needed = [*columns.values(), *map(table.find, wanted)]
        optional = {table.find(name) for name in options.ignore}
        if options.features or content.array is not None:
            optional = set(table.columns)
        more = [_with_site(part.table, options, site) for part in parts.values()]
        sides = np.repeat(np.arange(-1, len(more)), [part.rows for part in (table, *more)])
        given = {f"given_{split}": sides == at for at, split in enumerate(parts)}
        table = table.then(more, {n for n in optional if n and n not in needed}, "data.test_path")
        options = options.model_copy(update={"ignore": tuple(filter(table.find, options.ignore))})
    arrays = [content.array, *(part.array for part in parts.values())]
    records = interpret(table, arrays, columns, options, like, private=site is not None)
    records = replace(records, files=files, **given)
    if site is not None:
        records = records.take(_site_rows(records, site, table.origin, options, like))
    supervised = label or options.answers or options.has_tokens
    if not supervised and not all(np.isin(block, (0, 1)).all() for _, block in records.blocks()):
        hint = suggest("", list(table.columns)[:50])
        raise InputError(f"which column of {table.origin} is to be predicted? {hint}", "data.label")
    return settle_missing(records, columns, options)


def other_columns(options: FileOptions) -> list[str]:
    """The columns that hold a row's time and its free text."""
    return [*(options.time or ()), *options.text_columns]


def interpret(
    table: Table,
    arrays: list[NDArray[Any] | None],
    columns: dict[Role, str],
    options: FileOptions,
    like: Agreement | None,
    *,
    private: bool = False,
    answered: bool = True,
) -> Records:
    """Turns a table, and any input arrays beside it, into inputs, answers, clients and tasks.

    Rows that are not `answered` have no targets, and need a time only to be cut into windows.
    """
    answers = Answers(table, options, like.target_kind if like else options.target_kind)
    if answered:
        agreed_kind = like.target_kind if like else None
        answers = settle_answers(table, columns.get("label"), options, agreed_kind)
    options = answers.options
    table = with_one_hot_as_classes(answers.table, but=answers.arrays)
    if answers.kind != "numbers":
        columns = {role: name for role, name in columns.items() if role != "label"}
    roles: dict[Role, Grouping] = {}
    for role, name in columns.items():
        table.flat(name, f"data.{role}")
        if role != "task":
            read = groups.read_labels if role == "label" else groups.read_names
            roles[role] = read(table, name, options)
    timing = read_timing(
        table, columns.get("task"), options, like, answered=answered, clients=roles.get("client")
    )
    if timing.tasks is not None:
        roles["task"] = timing.tasks
    has_numbers = answered and not answers.arrays
    targets = [table.need(name, options.answers_key) for name in options.answers if has_numbers]
    if options.has_tokens:
        arrays = [read_tokens(table, options)]
        options = options.model_copy(update={"text": None})
    table, texts, encoded = _with_text_features(table, options, keep=answered)
    taken = [*columns.values(), *timing.columns, *(() if options.horizon else targets)]
    tabular = all(array is None for array in arrays) and not (like and like.shape)
    if not tabular and (options.length or options.text):
        key = "data.window" if options.length else "data.text"
        raise InputError(f"it needs a table, and {table.origin} holds arrays", key)
    chosen = options if tabular else options.model_copy(update={"features": (), "categorical": ()})
    if tabular and options.features is not None:
        listed = [name for name in options.features if name not in options.text_columns]
        chosen = options.model_copy(update={"features": (*listed, *encoded)})
    labels = roles.get("label")
    found = read_features(
        table,
        taken,
        chosen,
        like if tabular else None,
        targets=targets,
        labels=labels,
        private=private,
    )
    categories = found.categories
    if like is not None and options.match_case is False:
        roles, categories = _spelled_as_agreed(roles, categories, like)
    if options.duration and found.targets is not None:
        check_durations(table, targets[1], found.targets[:, 1])
    if answers.kind == "masks" and answers.arrays:
        size = table.arrays(answers.arrays).shape[1:]  # Grey images may come without a channel.
        arrays = [a[:, None] if a is not None and a.shape[1:] == size else a for a in arrays]
    values: Values = found.values if tabular else join_arrays(arrays, table.origin, like)
    if tabular and not found.names:
        raise InputError(f"{table.origin} has no column to learn from", "data.features")
    scale = 255 if values.dtype == np.uint8 and len(values.shape) > 2 else 1
    if options.binarize:
        if isinstance(values, Mapped):
            raise InputError(f"{table.origin} is too large. Save it binarised.", "data.binarize")
        values = (values > scale / 2).view(np.uint8)
        scale = 1
    return Records(
        values=values,
        full_scale=scale,
        features=found.names,
        categories=categories,
        roles=roles,
        period=timing.period,
        given_test=None,
        files={},
        place=table.place,
        target_names=tuple(targets),
        targets=found.targets,
        target_kind=answers.kind,
        arrays=_arrays_to_predict(answers, values.shape[2:], like),
        time=timing.times,
        time_columns=tuple(timing.columns),
        clock=timing.clock,
        ordering=like.ordering if like else ORDERING,
        texts=texts,
        encoded=frozenset(encoded),
        left_out=found.left_out,
    )


def _arrays_to_predict(
    answers: Answers, size: tuple[int, ...], like: Agreement | None
) -> NDArray[Any] | None:
    """`size` is the height and the width of the inputs."""
    table = answers.table
    if like is not None and answers.kind != like.target_kind:
        cause = f"{table.origin} has targets of the kind '{answers.kind}'"
        raise InputError(f"{cause}, and the run has '{like.target_kind}'", "data.label")
    if answers.arrays is None:
        return None
    if answers.kind == "masks":
        return read_masks(table, answers.arrays, size, answers.options, like.labels if like else ())
    arrays = read_arrays(table, answers.arrays)
    if like is not None and arrays.shape[1:] != like.target_shape:
        cause = (
            f"its array has the shape {arrays.shape[1:]}, and the run's have {like.target_shape}"
        )
        raise table.fault(0, answers.arrays, cause, "data.target")
    return arrays


def _spelled_as_agreed(
    roles: dict[Role, Grouping], categories: dict[str, Grouping], like: Agreement
) -> tuple[dict[Role, Grouping], dict[str, Grouping]]:
    """Names whose letter case does not count take the spelling that the run has for them."""
    names: dict[Role, list[str]] = {
        "label": list(like.labels),
        "client": list(map(str, like.clients)),
        "task": [task.name for task in like.tasks],
    }
    values = {column_key(name): listed for name, listed in like.categories.items()}
    return (
        {role: groups.respelled(found, names.get(role, ())) for role, found in roles.items()},
        {n: groups.respelled(found, values[column_key(n)]) for n, found in categories.items()},
    )


def _with_text_features(
    table: Table, options: FileOptions, keep: bool
) -> tuple[Table, Grouping | None, list[str]]:
    """The table with the encoder's features in place of its free text, and their names."""
    if options.text is None or options.encoder is None:
        return table, None, []
    names = [table.need(name, "data.text") for name in options.text_columns]
    texts = _texts(table, options)
    features = options.encoder.encode_texts(texts.names, keep)[texts.codes]
    first = options.text_columns[0]
    added = {f"{first}[{n}]": pa.chunked_array([feature]) for n, feature in enumerate(features.T)}
    rest = {key: column for key, column in table.columns.items() if key not in names}
    return replace(table, columns=rest | added), texts, list(added)


def read_tokens(table: Table, options: FileOptions) -> NDArray[Any]:
    """The tokens of each row's free text, of the shape (rows, 1, tokens)."""
    assert options.encoder is not None
    texts = _texts(table, options)
    return options.encoder.encode_texts(texts.names)[texts.codes, None]


def _texts(table: Table, options: FileOptions) -> Grouping:
    """Each row's free text, from all of its columns."""
    names = [table.need(name, "data.text") for name in options.text_columns]
    parts = [as_text(table.flat(name, "data.text")) for name in names]
    coded = pc.binary_join_element_wise(*parts, " ").combine_chunks().dictionary_encode()
    distinct = tuple(map(tidy, coded.dictionary.to_pylist()))
    return Grouping(np.asarray(coded.indices, np.int64), distinct)


def join_arrays(arrays: list[NDArray[Any] | None], origin: str, like: Agreement | None) -> Values:
    """The rows of these arrays, which must be alike, one after another."""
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
    if site is None or options.client is None:
        return table
    if table.find(options.client) and not (options.client == FILE and table.named_by_file):
        return table
    return table.with_constant(options.client, site)


def _site_rows(
    records: Records, site: str, origin: str, options: FileOptions, like: Agreement | None
) -> NDArray[np.int64]:
    clients = records.role("client")
    name = fold(tidy(site)) if options.match_case is False else tidy(site)
    if name != site and not (like and site in map(str, like.clients)):
        raise InputError(f"this client must join as '{name}', not as '{site}'", "data.client")
    if site not in clients.names:
        hint = suggest(site, clients.names[:50])
        raise InputError(f"{origin} has no rows of client '{site}'. {hint}", "data.client")
    return np.flatnonzero(np.isin(clients.codes, (clients.names.index(site), -1)))
