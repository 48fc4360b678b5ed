"""Reading a user's files under `data.public`, where the scenario alone settles the agreement."""

import logging
import math
from collections.abc import Iterable, Mapping

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.examples import Examples
from fedcl.data.naming import as_name, column_key, in_order
from fedcl.data.own.by_row import read_by_row
from fedcl.data.own.groups import recode
from fedcl.data.own.inputs import to_examples
from fedcl.data.own.options import FileOptions
from fedcl.data.own.reading import read_records
from fedcl.data.own.records import Records
from fedcl.data.own.splits import Splits, split
from fedcl.data.own.terms import AgreedTask, Agreement, Part, Summary

_log = logging.getLogger(__name__)
_PIXELS = (0.0, 255.0)


def blank_summary(site: str) -> Summary:
    """What a site says of its rows: nothing."""
    nothing = Part(cells={}, count=(), mean=(), squares=())
    return Summary(
        shape=(),
        full_scale=1,
        binary=False,
        features=(),
        categories={},
        period=None,
        files={},
        parts={site: nothing},
    )


def declared_agreement(
    options: FileOptions,
    clients: Iterable[str],
    earlier: Agreement | None,
    files: Mapping[str, str],
) -> Agreement:
    """The agreement that the scenario declares.

    An `earlier` one's clients and labels keep their place, and its tasks keep their outputs.
    """
    public = options.public
    assert public is not None
    had = [str(name) for name in earlier.clients] if earlier else []
    ranges = {column_key(name): ends for name, ends in public.ranges.items()}
    targets = options.target or ()
    unseen = set() if options.horizon else set(map(column_key, targets))
    numeric = [] if public.shape else [n for n in public.ranges if column_key(n) not in unseen]
    inputs = [_PIXELS] * public.shape[0] if public.shape else [public.ranges[n] for n in numeric]
    mean, std = _moments(inputs)
    target_mean, target_std = _moments([ranges[column_key(name)] for name in targets])
    # A site has `earlier` from its server, so that can only order and count the declared labels.
    earlier_labels = [name for name in earlier.labels if name in public.labels] if earlier else []
    labels = tuple(dict.fromkeys([*earlier_labels, *public.labels]))
    known = {task.name: min(task.known, len(labels)) for task in earlier.tasks} if earlier else {}
    widths = {name: known.get(name, len(labels)) for name in public.tasks or ("",)}
    return Agreement(
        defaults=2,
        shape=public.shape or (),
        full_scale=255 if public.shape else 1,
        binary=False,
        features=() if public.shape else (*numeric, *public.categories),
        categories={} if public.shape else public.categories,
        period=None if options.period == "none" else options.period,
        files=dict(files),
        labels=labels,
        clients=tuple(map(as_name, [*had, *sorted(set(clients) - set(had), key=in_order)])),
        tasks=tuple(
            AgreedTask(name=name, labels=tuple(range(width)), known=width, digest=0)
            for name, width in widths.items()
        ),
        mean=mean,
        std=std,
        targets=targets,
        target_mean=target_mean,
        target_std=target_std,
    )


def load_declared(
    options: FileOptions, seed: int, agreed: Agreement | None, site: str | None
) -> Examples:
    """Read the files as the scenario declares them. `agreed` only orders clients and labels.

    A real `site` trains on all of its rows. If it held some out, one row could decide which others.
    """
    options = options.model_copy(update={"period": options.period or "none"})
    terms = declared_agreement(options, (), agreed, {})
    if options.length:  # A window spans rows, so only `privacy.unit: client` allows one.
        records = _declared_rows(read_records(options, terms, site), terms)
    else:
        records = read_by_row(options, terms, site)
    records = _with_outputs(records, terms)
    if site is None:
        if not len(records):
            raise InputError(f"{options.path} has no row that fits it", "data.public")
        terms = declared_agreement(options, records.role("client").names, agreed, records.files)
        return to_examples(records, split(records, options, seed), terms, options)
    none = np.zeros(len(records), np.bool_)
    test = none if records.given_test is None else records.given_test
    validation = none if records.given_validation is None else records.given_validation
    cells = records.role("task").codes
    splits = Splits(
        cells=cells, tickets=cells.astype(np.uint64), test=test, server=none, validation=validation
    )
    return to_examples(records, splits, declared_agreement(options, [site], agreed, {}), options)


def _declared_rows(records: Records, terms: Agreement) -> Records:
    """The rows of the declared tasks, which must have declared labels."""
    tasks = records.role("task")
    rows = np.flatnonzero(recode(tasks, [task.name for task in terms.tasks]) >= 0)
    if not len(rows):
        cause = f"no row is of a task that it lists. The first is of '{tasks.names[0]}'."
        raise InputError(cause, "data.public.tasks")
    records = records.take(rows)
    labels = records.role("label")
    for row in np.flatnonzero(recode(labels, terms.labels or ("",)) < 0)[:1]:
        cause = f"{records.place(row)} has the label '{labels.names[labels.codes[row]]}'"
        raise InputError(f"{cause}, which it does not list", "data.public.labels")
    return records


def _with_outputs(records: Records, terms: Agreement) -> Records:
    """Leaves out each row whose label was added after its task, which has no output for it.

    A refusal would tell the server, which says when each label was added, that there is such a row.
    """
    if not terms.labels:
        return records
    tasks = recode(records.role("task"), [task.name for task in terms.tasks])
    known = np.array([task.known for task in terms.tasks])
    fits = recode(records.role("label"), terms.labels) < known[tasks]
    if fits.all():
        return records
    first = records.place(np.flatnonzero(~fits)[0])
    _log.warning("Rows whose label is newer than their task are left out. The first is %s.", first)
    return records.take(np.flatnonzero(fits))


def _moments(ranges: list[tuple[float, float]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The means and deviations of values that are spread evenly over these ranges."""
    means = tuple((low + high) / 2 for low, high in ranges)
    return means, tuple((high - low) / math.sqrt(12) for low, high in ranges)
