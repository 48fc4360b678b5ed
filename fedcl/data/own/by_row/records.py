"""From the cells of each file to records, without the rows that cannot be used."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.catalog import Split
from fedcl.data.examples import Grouping, Mask
from fedcl.data.naming import column_key, fold
from fedcl.data.own import times
from fedcl.data.own.answers import NO_FLAG, read_flags, with_one_hot_as_classes
from fedcl.data.own.by_row import cells
from fedcl.data.own.by_row.files import Opened, read_splits
from fedcl.data.own.content import Content
from fedcl.data.own.groups import lookalikes, recode, renamed
from fedcl.data.own.marks import refuse_marks
from fedcl.data.own.masks import IGNORED, without_channel
from fedcl.data.own.options import FILE, LABELS, FileOptions, Role
from fedcl.data.own.reading import join_arrays, read_tokens
from fedcl.data.own.records import Records
from fedcl.data.own.splits import name_keys
from fedcl.data.own.tables import Table, as_text
from fedcl.data.own.terms import Agreement
from fedcl.data.own.timing import only_dates
from fedcl.data.own.zones import without_zones

FARTHEST = 1e6
"""How many widths of its range a number may lie outside it. Beyond, gradients could overflow."""
_log = logging.getLogger(__name__)


def read_by_row(
    options: FileOptions, terms: Agreement, site: str | None, by_group: bool = False
) -> Records:
    """The usable rows of the declared tasks. A `site` gets only its own, which may be none.

    `by_group` is true where groups are the unit of privacy.
    """
    if options.time and options.period != "none" and not options.task:
        raise InputError("under data.public, name the column of dates as data.task", "data.period")
    if options.binarize and terms.shape:
        raise InputError("it is for images whose pixels are bytes", "data.public.shape")
    needed = [name for role, name in options.roles().items() if role != "client" or site is None]
    needed += [*terms.features, *terms.targets, *options.text_columns]
    if options.public and options.public.id is not None:
        needed.append(options.public.id)
    opened = _open(options.path, needed, options, "data.path")
    parts = opened.parts
    files = {options.path.name: opened.sha}
    if options.test_path is not None:
        tests = _open(options.test_path, needed, options, "data.test_path")
        parts = [(split, part) for split, part in parts if split != "test"]
        parts += [("test", part) for _, part in tests.parts]
        name = options.test_path.name
        files[f"{name} (test)" if name in files else name] = tests.sha
    for split, part in opened.parts:
        if split == "validation" or (split == "test" and options.test_path is None):
            files[f"{options.path.name} ({split})"] = part.sha
    readers = [_RowReader(part, options, terms, site) for _, part in parts]
    records = _joined([reader.read(by_group) for reader in readers], [split for split, _ in parts])
    if options.has_tokens:
        tokens = [read_tokens(part.table, options) for _, part in parts]
        records = replace(records, values=np.concatenate(tokens))
    elif terms.shape:
        values = join_arrays([part.array for _, part in parts], str(options.path), terms)
        if values.dtype != np.uint8:
            raise InputError("it is for images whose pixels are bytes", "data.public.shape")
        records = replace(records, values=values)
    elif options.binarize:
        records = replace(records, values=(np.asarray(records.values) > 0.5).view(np.uint8))
    usable = np.concatenate([reader.usable for reader in readers])
    records = replace(records, files=files).take(np.flatnonzero(usable))
    _note_doubts(records, options)
    return _without_unused_clients(records)


def _open(path: Path, needed: list[str], options: FileOptions, key: str) -> Opened:
    try:
        return read_splits(path, needed, options)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", key) from None
    except InputError as error:
        raise InputError(error.message, error.key or key) from error.__cause__


class _RowReader:
    """Reads the rows of one file, and marks those that are `usable`."""

    def __init__(
        self, content: Content, options: FileOptions, terms: Agreement, site: str | None
    ) -> None:
        assert options.public is not None
        self._table = content.table
        if not options.answers:
            self._table = with_one_hot_as_classes(content.table, by_row=True)
        self._label = options.one_label or content.label
        self._options = options
        self._terms = terms
        self._site = site
        self._ranges = {column_key(name): ends for name, ends in options.public.ranges.items()}
        self.usable = np.ones(content.table.rows, np.bool_)

    def read(self, by_group: bool) -> Records:
        """All the file's rows, usable or not."""
        options = self._options
        terms = self._terms
        roles: dict[Role, Grouping] = {}
        if options.client is not None:
            roles["client"] = self._clients(options.client)
        if options.task is not None:
            roles["task"] = self._tasks(self._table.need(options.task, "data.task"))
        splits_rows = self._site is None or (options.public and options.public.calendar)
        if options.group is not None and (splits_rows or by_group):
            groups = self._names(self._table.need(options.group, "data.group"))
            # A budget goes by the name, so no setting and no change of case may make a new one.
            roles["group"] = renamed(groups, list(map(fold, groups.names))) if by_group else groups
        if terms.row_labels:
            roles["label"] = self._labels()
        targets = list(map(self._answers, terms.targets))
        values = np.empty((self._table.rows, len(terms.numeric)))
        for at, name in enumerate(terms.numeric):
            values[:, at] = self._numbers(name, required=False)
        return Records(
            values=values,
            full_scale=terms.full_scale,
            features=terms.features,
            categories={name: self._categories(name) for name in terms.categories},
            roles=roles,
            period=terms.period,
            given_test=None,
            files={},
            place=self._table.place,
            target_names=terms.targets,
            targets=np.stack(targets, 1) if targets else None,
            target_kind=terms.target_kind,
            arrays=self._masks() if terms.target_kind == "masks" else None,
            time=self._times(),
            ordering=terms.ordering,
            ids=self._ids(),
            groups_apart=by_group,
        )

    def _ids(self) -> NDArray[np.uint64] | None:
        public = self._options.public
        if public is None or public.id is None:
            return None
        return name_keys(self._names(self._table.need(public.id, "data.public.id")), "id")

    def _clients(self, column: str) -> Grouping:
        table = self._table
        site = self._site
        if site is None:
            return self._names(table.need(column, "data.client"))
        # A site's own file need not say in each row whose it is.
        name = None if column == FILE and table.named_by_file else table.find(column)
        if name is not None:
            found = self._names(name, required=not table.named_by_row)
            others = (recode(found, [site]) < 0) & (found.codes >= 0)
            self._note(others, name, f"is not '{site}'. The row is left out")
            self.usable &= ~others
        return Grouping(np.zeros(table.rows, np.int64), (site,))

    def _names(self, name: str, required: bool = True) -> Grouping:
        found = cells.read_names(self._table, name, self._options)
        if required:
            self._lacks(found.codes < 0, name, "is missing", required=True)
        if self._options.match_case is False:
            return renamed(found, [fold(text) for text in found.names])
        if self._options.match_case is None and (pair := lookalikes(found.names)):
            rows = found.codes == found.names.index(pair[1])
            self._note(rows, name, f"is not taken for '{pair[0]}', unless data.match_case is false")
        return found

    def _tasks(self, name: str) -> Grouping:
        declared = tuple(task.name for task in self._terms.tasks)
        found, undated = cells.read_periods(self._table, name, self._options)
        codes = cells.match(found, declared, self._options)
        self._lacks(found.codes < 0, name, "is missing", required=True)
        cause = "is no date, or may have the day or the month first, which data.date_format settles"
        self._lacks(undated & (codes < 0), name, cause, required=True)
        self._note(codes < 0, name, "is in none of the run's tasks, so the row waits")
        self.usable &= codes >= 0
        return Grouping(codes, declared)

    def _labels(self) -> Grouping:
        label = self._label or next(filter(self._table.find, LABELS), LABELS[0])
        name = self._table.need(label, "data.label")
        found = cells.read_names(self._table, name, self._options)
        codes = cells.match(found, self._terms.labels, self._options)
        self._lacks(codes < 0, name, "is not in data.public.labels", required=True)
        return Grouping(codes, self._terms.labels)

    def _answers(self, column: str) -> NDArray[np.float64]:
        options = self._options
        name = self._table.need(column, options.answers_key)
        if column in options.flags:
            values, unread = read_flags(self._table, name, options)
            self._lacks(unread, name, NO_FLAG, required=True)
            self._lacks(np.isnan(values), name, "is missing", required=True)
            return values
        values = self._numbers(column, required=True)
        if column == options.duration:
            self._lacks(values < 0, name, "is a negative duration", required=True)
        return values

    def _masks(self) -> NDArray[Any]:
        """A pixel is ignored unless its value is declared, and a row if all its pixels are."""
        table = self._table
        name = table.need(str(self._label), "data.label")
        size = self._terms.target_shape
        masks = without_channel(table.arrays(name), size) if table.holds_arrays(name) else None
        if masks is None or masks.shape[1:] != size:
            raise InputError(
                f"{table.origin}: '{name}' must hold masks of the size {size}", "data.label"
            )
        is_declared = np.isin(masks, list(map(int, self._terms.labels)))
        self.usable &= is_declared.any((1, 2))
        return np.where(is_declared, masks, np.int32(IGNORED)).astype(np.int32)

    def _categories(self, column: str) -> Grouping:
        name = self._table.need(column, "data.public.categories")
        declared = self._terms.categories[column]
        found = cells.read_names(self._table, name, self._options)
        codes = cells.match(found, declared, self._options)
        self._lacks(found.codes < 0, name, "is missing", required=False)
        unknown = (codes < 0) & (found.codes >= 0)
        self._note(unknown, name, "is not in data.public.categories, so it counts as missing")
        return Grouping(codes, declared)

    def _numbers(self, column: str, required: bool) -> NDArray[np.float64]:
        name = self._table.need(column, "data.public.ranges")
        values, unread = cells.read_numbers(self._table, name, self._options)
        low, high = self._ranges[column_key(column)]
        margin = FARTHEST * (high - low)
        far = (values < low - margin) | (values > high + margin)
        self._lacks(np.isnan(values) & ~unread, name, "is missing", required)
        cause = "is no number, or its decimal mark is not clear, which data.decimal settles"
        self._lacks(unread, name, cause, required)
        self._lacks(far, name, "is far outside its range in data.public.ranges", required)
        return np.where(far, np.nan, values)

    def _times(self) -> NDArray[np.float64] | None:
        """They order the rows of a window, and decide which rows a simulation holds out."""
        options = self._options
        table = self._table
        if not options.length and (self._site is not None or options.split in ("random", "group")):
            return None
        names = [table.need(name, "data.time") for name in options.time or ()]
        if not names and options.task and self._terms.period:
            names = [table.need(options.task, "data.task")]
        if not (names or options.length):
            names = only_dates(table, options, answered=True)
        if not names:
            return None
        table, offsets = without_zones(table, names) if self._terms.ordering > 1 else (table, None)
        ahead = 0 if offsets is None else offsets
        if len(names) > 1:
            return times.read_times(table, names, options)[0] - ahead
        found = cells.read_times(table, names[0], options) - ahead
        self._note(np.isnan(found), names[0], "is no clear time, so the row counts as the earliest")
        return np.nan_to_num(found, nan=np.finfo(np.float64).min)

    def _lacks(self, rows: Mask, name: str, cause: str, required: bool) -> None:
        """Apply `data.missing` to rows that lack a value. A `required` one is never filled in."""
        rule = self._options.missing
        if rule == "refuse":
            for row in np.flatnonzero(rows & self.usable)[:1]:
                cell = _quoted(self._table, name, row)
                raise self._table.fault(row, name, f"{cell} {cause}", "data.missing")
        elif rule == "drop" or required:
            self._note(rows, name, f"{cause}. The row is left out")
            self.usable &= ~rows
        else:
            self._note(rows, name, f"{cause}. It is filled in")

    def _note(self, rows: Mask, name: str, what: str) -> None:
        found = np.flatnonzero(rows & self.usable)
        if len(found):
            note = "%s, column '%s': %s %s (%d of %d rows)."
            cell = _quoted(self._table, name, found[0])
            _log.warning(note, self._table.place(found[0]), name, cell, what, len(found), len(rows))


def _quoted(table: Table, name: str, row: int) -> str:
    text = as_text(table.columns[name].slice(row, 1))[0].as_py()
    return repr(text[:60]) if text.strip() else "the value"


def _joined(parts: list[Records], splits: list[Split]) -> Records:
    """The rows of several files, one after another."""
    first = parts[0]
    sizes = [len(part) for part in parts]
    files = np.repeat(np.arange(len(parts)), sizes)
    starts = np.cumsum([0, *sizes])
    sides = np.array(splits)[files]
    targets = [part.targets for part in parts if part.targets is not None]
    arrays = [part.arrays for part in parts if part.arrays is not None]
    ids = [part.ids for part in parts if part.ids is not None]
    timed = [part.time for part in parts if part.time is not None]
    return replace(
        first,
        values=np.concatenate([np.asarray(part.values) for part in parts]),
        categories={n: _together([part.categories[n] for part in parts]) for n in first.categories},
        roles={role: _together([part.roles[role] for part in parts]) for role in first.roles},
        place=lambda row: parts[files[row]].place(row - starts[files[row]]),
        given_test=sides == "test" if "test" in splits else None,
        given_validation=sides == "validation" if "validation" in splits else None,
        targets=np.concatenate(targets) if targets else None,
        arrays=np.concatenate(arrays) if arrays else None,
        time=np.concatenate(timed) if len(timed) == len(parts) else None,
        ids=np.concatenate(ids) if ids else None,
    )


def _together(parts: list[Grouping]) -> Grouping:
    codes = []
    names: list[str] = []
    for part in parts:
        codes.append(np.where(part.codes < 0, -1, part.codes + len(names)))
        names += part.names
    return renamed(Grouping(np.concatenate(codes), ()), names)


def _without_unused_clients(records: Records) -> Records:
    """A client whose only rows are left out, such as a repeated header's, is no client."""
    if "client" not in records.roles:
        return records
    clients = records.roles["client"]
    used = set(np.unique(clients.codes).tolist())
    names = [name if code in used else "" for code, name in enumerate(clients.names)]
    return replace(records, roles={**records.roles, "client": renamed(clients, names)})


def _note_doubts(records: Records, options: FileOptions) -> None:
    """These checks look across rows, so they may only be logged."""
    if not len(records):
        _log.warning("%s has no row that this client can train on.", options.path)
    if options.missing_values is None:
        try:
            refuse_marks(records)
        except InputError as doubt:
            _log.warning("%s", doubt.message)
