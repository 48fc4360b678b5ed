"""The whole way from a user's files to examples, in a simulation or at one site."""

import logging
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.examples import Examples
from fedcl.data.own.agreement import agree
from fedcl.data.own.declared import blank_summary, load_declared
from fedcl.data.own.disclosures import Disclosures
from fedcl.data.own.formats import table_files
from fedcl.data.own.groups import recode
from fedcl.data.own.inputs import to_examples
from fedcl.data.own.options import FileOptions
from fedcl.data.own.reading import read_records
from fedcl.data.own.records import Records
from fedcl.data.own.scale import check_scale
from fedcl.data.own.splits import Splits, split
from fedcl.data.own.summary import summarise
from fedcl.data.own.terms import LEAST_ROWS, NO_ROWS, Agreement, Summary
from fedcl.data.own.withholding import withhold

_log = logging.getLogger(__name__)


def load(
    options: FileOptions, seed: int, agreed: dict[str, Any] | None, site: str | None
) -> Examples:
    """Reads, splits and encodes the files. A `site` reads only its own rows, as was `agreed`."""
    terms = read_agreement(agreed)
    if options.public:
        return load_declared(options, seed, terms, site)
    options = under_agreed_defaults(options, terms)
    site = site if terms else None
    records = _read(options, terms, site)
    if terms is not None and site is not None:
        records = _agreed_rows(records, terms, site)
    splits = split(records, options, seed)
    if terms is None or site is None:
        earlier = terms
        terms = agree(options, {"": summarise(records, splits, options)}, terms)
        if earlier is not None and terms is not earlier:
            _check_scale(records, splits, terms, options)
    else:
        _check_unchanged(records, splits, terms, options, site)
        _check_scale(records, splits, terms, options)
        if (known := _with_agreed_labels(records, terms)) is not records:
            records = known
            splits = split(records, options, seed)
    return to_examples(records, splits, terms, options)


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
    if options.public:
        load_declared(options, seed, terms, site)  # so that a faulty file shows at once
        return blank_summary(site)
    options = under_agreed_defaults(options, terms)
    records = _read(options, terms, site)
    splits = split(records, options, seed)
    if terms is not None:
        _check_scale(records, splits, terms, options)
    summary = summarise(records, splits, options, disclosed=True)
    if terms is not None:
        # A run's categories are fixed when it begins, so a site need not name any further ones.
        summary = summary.model_copy(update={"categories": dict.fromkeys(summary.categories, ())})
    return summary if told is None else withhold(summary, records, splits, terms, told)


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


def _agreed_rows(records: Records, terms: Agreement, site: str) -> Records:
    """Rows of tasks that the run lacks wait for the next extension.

    So do those of a task that the site has not described, if they are too few to be counted aloud.
    """
    if site not in map(str, terms.clients):
        raise InputError(f"the run began without client '{site}'. Extend it to add one.", "data")
    tasks = records.role("task")
    agreed = {task.name for task in terms.tasks}
    described = terms.digests.get(site) or agreed
    sizes = np.bincount(tasks.codes, minlength=len(tasks.names))
    known = [
        code
        for code, name in enumerate(tasks.names)
        if name in described or (name in agreed and sizes[code] >= LEAST_ROWS)
    ]
    if not len(rows := np.flatnonzero(np.isin(tasks.codes, known))):
        raise InputError("the data has changed since the run began: its tasks are gone", "data")
    return records.take(rows)


def _with_agreed_labels(records: Records, terms: Agreement) -> Records:
    """A label that is new to a task is not disclosed for a few rows, so those rows wait."""
    if "label" not in records.roles:
        return records
    agreed = np.zeros((len(terms.tasks), len(terms.labels) + 1), np.bool_)
    for at, task in enumerate(terms.tasks):
        agreed[at, list(task.labels)] = True
    tasks = recode(records.role("task"), [task.name for task in terms.tasks])
    known = agreed[tasks, recode(records.role("label"), terms.labels)]
    if not known.all():
        note = "%s: its task was agreed without its label, so the row is left out (%d such rows)."
        _log.warning(note, records.place(int(known.argmin())), (~known).sum())
    return records.take(np.flatnonzero(known))


def _check_unchanged(
    records: Records, splits: Splits, terms: Agreement, options: FileOptions, site: str
) -> None:
    if not terms.files:  # The site has no record of what it described.
        return
    changed = [name for name, sha in records.files.items() if sha not in terms.files.values()]
    if changed and site in terms.digests:
        cells = summarise(records, splits, options, disclosed=True).parts[site].cells
        now = {task: cells.get(task, NO_ROWS) for task in terms.digests[site]}
        same = {task: cell.train for task, cell in now.items()} == terms.rows[site]
        if same and all(terms.digests[site][task] in (0, now[task].digest) for task in now):
            return
    if changed:
        raise InputError(
            f"the data has changed since the run began: {changed[0]}. Put the earlier file back "
            "until the run has finished. The next extension accepts the changes.",
            "data",
        )


def _check_scale(records: Records, splits: Splits, terms: Agreement, options: FileOptions) -> None:
    if options.scale == "check":
        check_scale(records, splits.cells, terms)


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
