"""The whole way from a user's files to examples, in a simulation or at one site."""

import logging
from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.core.formatting import count
from fedcl.data import placements
from fedcl.data.catalog import Indices
from fedcl.data.examples import Examples, Mask
from fedcl.data.naming import column_key
from fedcl.data.own.agreement import agree
from fedcl.data.own.declared import blank_summary, load_declared
from fedcl.data.own.disclosures import Disclosures
from fedcl.data.own.formats import table_files
from fedcl.data.own.groups import extended, first_row
from fedcl.data.own.inputs import to_examples
from fedcl.data.own.options import FileOptions
from fedcl.data.own.placing import Limits, late_rows, place, presume
from fedcl.data.own.readiness import real_periods
from fedcl.data.own.reading import read_records
from fedcl.data.own.recall import Memory, Recalled, recall
from fedcl.data.own.records import Records
from fedcl.data.own.scale import check_scale
from fedcl.data.own.splits import TRAIN, split
from fedcl.data.own.summary import summarise
from fedcl.data.own.terms import Agreement, Summary
from fedcl.data.own.withholding import withhold
from fedcl.data.period_rules import PeriodRules

_MOST_NOTES = 5
_GLANCE = 50_000
_log = logging.getLogger(__name__)


def load(
    options: FileOptions,
    rules: PeriodRules,
    seed: int,
    agreed: dict[str, Any] | None,
    site: str | None,
) -> Examples:
    """Reads, splits and encodes the files. A `site` reads only its own rows, as was `agreed`."""
    agreed, memory = placements.taken_from(agreed)
    earlier = read_agreement(agreed)
    if options.public:
        return load_declared(options, rules, seed, earlier, memory=memory, site=site)
    options = under_agreed_defaults(options, earlier)
    site = site if earlier else None
    if earlier and site is not None and site not in map(str, earlier.clients):
        cause = f"the run began without client '{site}', which can join when the next period opens"
        raise InputError(cause, "data")
    known = earlier.rows if earlier and site is None else None
    recalled = _recall(options, seed, earlier, memory, site, known=known, once=rules.once)
    if earlier and site is not None:
        terms = earlier
        described = terms.digests.get(site)
    else:
        terms = _agree_alone(recalled, options, rules, earlier)
        described = None
    limits = Limits(shared_outputs=rules.shared_outputs, described=described)
    placed = place(recalled, terms, limits)
    unchecked = placed.is_new | (site is not None and memory is None)
    if earlier is None:  # That only leads to a note, for which some of the rows will do.
        unchecked[np.arange(len(unchecked)) % (len(unchecked) // _GLANCE + 1) > 0] = False
    try:
        _check_scale(placed.records, placed.splits.cells, unchecked, terms, options)
    except InputError as doubt:
        if earlier:
            raise
        # A new simulation may be meant to show such a shift.
        _log.warning("A real site would stop at a later task, where %s", doubt.message)
    return to_examples(placed, terms, options)


def training_rows(options: FileOptions, seed: int) -> tuple[Records, Indices]:
    """The files' rows, and those of them that a new run would not hold out."""
    records = _read(options, None, None)
    return records, np.flatnonzero(split(records, options, seed).sides == TRAIN)


def summarise_site(
    options: FileOptions,
    seed: int,
    site: str,
    earlier: dict[str, Any] | None,
    told: Disclosures | None,
) -> Summary:
    """Reads a site's files, and returns what the site tells the server about them."""
    if options.server_fraction:
        raise InputError("the server cannot hold rows of the sites' files", "data.server_fraction")
    terms = read_agreement(earlier)
    if options.public:  # It is read so that a faulty file shows at once.
        load_declared(options, PeriodRules(), seed, terms, memory=None, site=site)
        return blank_summary(site)
    memory = {site: told.placements} if told and told.placements else None
    options = under_agreed_defaults(options, terms)
    known = {site: told.tasks} if told and told.tasks else None
    recalled = _recall(options, seed, terms, memory, site, known=known)
    records = recalled.records
    late = late_rows(recalled, terms)
    summary = summarise(records, recalled.splits, options, terms, late, disclosed=True)
    if terms is not None:
        _check_scale(records, recalled.splits.cells, late | (recalled.entries < 0), terms, options)
        _check_spelling(summary, terms, options)
    _note_slivers(summary, records, terms)
    if told is None:
        return summary
    told.placements = recalled.memory.get(site, told.placements)
    return withhold(summary, records, recalled.splits, late, terms, told=told)


def read_agreement(given: dict[str, Any] | None) -> Agreement | None:
    """Validates the agreement that a run has stored or a server has sent."""
    return None if given is None else Agreement.read(given, "the run's record of its data")


def under_agreed_defaults(options: FileOptions, terms: Agreement | None) -> FileOptions:
    """The options, with the `defaults` that the agreement records."""
    if terms is None or terms.defaults > 1:
        return options
    marks = options.missing_values
    then = {"split": "random", "header": True, "missing_values": () if marks is None else marks}
    return options.model_copy(update=then)


def _recall(
    options: FileOptions,
    seed: int,
    terms: Agreement | None,
    memory: Memory | None,
    site: str | None,
    *,
    known: Mapping[str, Collection[str]] | None,
    once: bool = False,
) -> Recalled:
    """Read the rows. `known` has the periods that each client had, for want of a `memory`."""
    records = _read(options, terms, site)
    cut = partial(split, options=options, seed=seed)
    if memory is None and terms is not None:
        memory = presume(records, terms, cut, known, once=once)
    return recall(records, memory or {}, terms, cut, once=once)


def _agree_alone(
    recalled: Recalled, options: FileOptions, rules: PeriodRules, earlier: Agreement | None
) -> Agreement:
    """The agreement of a simulation, which has every client's rows."""
    late = late_rows(recalled, earlier)
    summary = summarise(recalled.records, recalled.splits, options, earlier, late)
    outcome = agree(options, {"": summary}, earlier, rules)
    if outcome.agreement is None:
        raise InputError(f"no period can open. {outcome.waiting[0]}", "data.period")
    for sentence in outcome.waiting[:1]:
        _log.warning("%s", sentence)
    return outcome.agreement


def _check_scale(
    records: Records, cells: Indices, is_new: Mask, terms: Agreement, options: FileOptions
) -> None:
    """Rows that were accepted once are not checked again."""
    if options.scale == "check" and len(rows := np.flatnonzero(is_new)):
        check_scale(records.take(rows), cells[rows], terms)


def _check_spelling(summary: Summary, terms: Agreement, options: FileOptions) -> None:
    """A name that the run spells otherwise stops this site, and not the server with all others."""
    [part] = summary.parts.values()
    cells = part.cells.values()
    extended(terms.labels, (label for cell in cells for label in cell.labels), options, "label")
    agreed = {column_key(name): values for name, values in terms.categories.items()}
    for name in summary.categories:
        found = (value for cell in cells for value in cell.categories.get(name, ()))
        extended(agreed[column_key(name)], found, options, "category")


def _note_slivers(summary: Summary, records: Records, terms: Agreement | None) -> None:
    [part] = summary.parts.values()
    periods = records.role("task")
    real = real_periods({period: cell.train for period, cell in part.cells.items()})
    tasks = {task.name for task in terms.tasks} if terms else set()
    for period in sorted(part.cells.keys() - real - tasks)[-_MOST_NOTES:]:
        cell = part.cells[period]
        _log.warning(
            "%s is of period %s, which has only %s here. They do not count towards opening it.",
            records.place(first_row(periods, periods.names.index(period))),
            period,
            count(cell.train + cell.test, "row"),
        )


def _read(options: FileOptions, like: Agreement | None, site: str | None) -> Records:
    try:
        paths = [f for p in (options.path, options.test_path) if p for f in table_files(p) or [p]]
        if like is not None or not all(map(Path.is_file, paths)):
            return read_records(options, like, site)
        stats = zip(paths, map(Path.stat, paths), strict=True)
        stamps = tuple((path, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for path, s in stats)
    except OSError as error:
        raise InputError(f"cannot read {options.path}: {error.strerror}", "data.path") from None
    return _read_once(options, site, stamps)


@lru_cache(maxsize=1)
def _read_once(options: FileOptions, site: str | None, stamps: object) -> Records:
    """A comparison reads the same file for every method and seed."""
    return read_records(options, None, site)
