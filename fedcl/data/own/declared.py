"""Reading a user's files under `data.public`, where the scenario alone settles the agreement."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.core.formatting import count
from fedcl.data.cuts import draw_lots
from fedcl.data.examples import Examples
from fedcl.data.naming import as_name, column_key, in_order
from fedcl.data.orders import MOST_TASKS
from fedcl.data.own import calendar, changes
from fedcl.data.own.agreement import Outcome
from fedcl.data.own.by_row import read_by_row
from fedcl.data.own.groups import recode
from fedcl.data.own.inputs import to_examples
from fedcl.data.own.options import FileOptions
from fedcl.data.own.placing import Limits, place, presume
from fedcl.data.own.readiness import open_periods
from fedcl.data.own.reading import read_records
from fedcl.data.own.recall import Cutter, Memory, recall, row_keys, rows_by_client
from fedcl.data.own.records import Records
from fedcl.data.own.splits import Splits, name_keys, split
from fedcl.data.own.terms import ORDERING, AgreedTask, Agreement, Part, Summary
from fedcl.data.period_rules import PeriodRules

_HISTORY = {"ordering", "past", "began", "rounds", "changes"}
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
    tasks: Sequence[str],
    *,
    rules: PeriodRules,
) -> Agreement:
    """The agreement that the scenario declares, with these of its `tasks`.

    An `earlier` one's clients and labels keep their place, and its tasks keep their outputs.
    """
    public = options.public
    assert public is not None
    had = [str(name) for name in earlier.clients] if earlier else []
    ranges = {column_key(name): ends for name, ends in public.ranges.items()}
    ranges |= dict.fromkeys(map(column_key, options.flags), (0.0, 1.0))
    targets = options.answers
    unseen = set() if options.horizon else set(map(column_key, targets))
    shape: tuple[int, ...] = public.shape or ()
    if options.has_tokens and options.encoder:
        shape = options.encoder.encode_texts([""]).shape
    numeric = [] if shape else [n for n in public.ranges if column_key(n) not in unseen]
    inputs = [_PIXELS] * shape[0] if shape else [public.ranges[n] for n in numeric]
    mean, std = _moments(inputs)
    target_mean, target_std = _moments([ranges[column_key(name)] for name in targets])
    # A site has `earlier` from its server, so that can only order and count the declared labels.
    earlier_labels = [name for name in earlier.labels if name in public.labels] if earlier else []
    labels = tuple(dict.fromkeys([*earlier_labels, *public.labels]))
    known = {task.name: min(task.known, len(labels)) for task in earlier.tasks} if earlier else {}
    widths = {name: known.get(name, len(labels)) for name in tasks}
    history: dict[str, Any] = {"ordering": ORDERING}
    if earlier:
        history = earlier.model_dump(include=_HISTORY, exclude_unset=True)
    if earlier and len(tasks) > len(earlier.tasks):
        history["past"] = len(earlier.tasks) if rules.in_step else 0
    if options.target_kind != "numbers":
        history["target_kind"] = options.target_kind
    if public.masks and public.shape:
        history["target_shape"] = public.shape[1:]
    agreed = Agreement(
        **history,
        defaults=2,
        shape=shape,
        full_scale=255 if public.shape else 1,
        binary=False,
        features=() if shape else (*numeric, *public.categories),
        categories={} if shape else public.categories,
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
    if earlier and (sentences := changes.of_labels(agreed, len(earlier.tasks))):
        return agreed.model_copy(update={"changes": (*earlier.changes, *sentences)})
    return agreed


def agree(
    options: FileOptions,
    sites: Iterable[str],
    earlier: Agreement | None,
    rules: PeriodRules,
    now: date | None,
) -> Outcome:
    """The agreement of real sites. The periods of a calendar open by the day that it is `now`."""
    assert options.public is not None
    if options.public.calendar is None:
        tasks = options.public.tasks or ("",)
        return Outcome(declared_agreement(options, sites, earlier, {}, tasks, rules=rules))
    had = len(earlier.tasks) if earlier else 0
    ended = calendar.ended_periods(options, now or calendar.today())
    grace = count(options.public.calendar.grace_days, "day")
    following = max(had, len(ended))
    waiting = tuple(
        f"Period {name} waits: it opens {grace} after its end."
        for name in calendar.first_periods(options, following + 1)[following:]
    )
    if len(ended) <= had:
        return Outcome(earlier, waiting)
    return Outcome(declared_agreement(options, sites, earlier, {}, ended, rules=rules), waiting)


def load_declared(
    options: FileOptions,
    rules: PeriodRules,
    seed: int,
    agreed: Agreement | None,
    *,
    memory: Memory | None,
    site: str | None,
) -> Examples:
    """Read the files as the scenario declares them. `agreed` only orders clients and labels, and
    says how many periods have opened.

    A real `site` holds rows out only under a calendar, to judge each new model by them.
    """
    options = options.model_copy(update={"period": options.period or "none"})
    assert options.public is not None
    tasks = options.public.tasks or ("",)
    if options.public.calendar:
        opened = len(agreed.tasks) if agreed and site is not None else MOST_TASKS
        tasks = calendar.first_periods(options, opened)
    terms = declared_agreement(options, (), agreed, {}, tasks, rules=rules)
    if options.length and not rules.by_group:  # Privacy then covers the site as a whole.
        records = _declared_rows(read_records(options, terms, site), terms)
    else:
        records = read_by_row(options, terms, site, rules.by_group)
    cut: Cutter = _as_given
    if site is None:
        if not len(records):
            raise InputError(f"{options.path} has no row that fits it", "data.public")
        cut = partial(split, options=options, seed=seed)
        if options.public.calendar:
            tasks = tasks[: _periods_with_rows(records, tasks, agreed, rules)]
        clients = records.role("client").names
        terms = declared_agreement(options, clients, agreed, records.files, tasks, rules=rules)
    else:
        terms = declared_agreement(options, [site], agreed, {}, tasks, rules=rules)
        if options.public.calendar:
            cut = partial(_each_by_itself, terms=terms, options=options, seed=seed)
    if memory is None and agreed is not None:
        memory = presume(records, agreed, cut, once=rules.once)
    recalled = recall(records, memory or {}, terms, cut, by_row=site is not None, once=rules.once)
    return to_examples(place(recalled, terms, Limits()), terms, options)


def _as_given(records: Records) -> Splits:
    none = np.zeros(len(records), np.bool_)
    cells = records.role("task").codes
    return Splits(
        cells=cells,
        tickets=cells.astype(np.uint64),
        test=none if records.given_test is None else records.given_test,
        server=none,
        validation=none if records.given_validation is None else records.given_validation,
    )


def _each_by_itself(records: Records, terms: Agreement, options: FileOptions, seed: int) -> Splits:
    """A row's side follows from its values, or its group's name. No row decides another's."""
    if options.length and not records.groups_apart:  # Windows need runs of rows.
        return split(records, options, seed)
    splits = _as_given(records)
    if records.given_test is not None:
        return splits
    groups = records.roles.get("group")
    keys = row_keys(records, terms) if groups is None else name_keys(groups, "group")
    test = draw_lots(keys, seed, "test-rows") < options.test_fraction * 2.0**64
    return replace(splits, test=test & ~splits.validation)


def _periods_with_rows(
    records: Records, periods: Sequence[str], agreed: Agreement | None, rules: PeriodRules
) -> int:
    """A simulation has no clock, so its calendar ends with the last period that is ready."""
    names = records.role("task").names
    rows = {}
    for client, found in rows_by_client(records):
        sizes = np.bincount(records.role("task").codes[found], minlength=len(names))
        rows[client] = {names[code]: int(sizes[code]) for code in np.flatnonzero(sizes)}
    ready = open_periods(rows, (), (), rules, dated=True).periods
    return max([len(agreed.tasks) if agreed else 1, *(periods.index(name) + 1 for name in ready)])


def _declared_rows(records: Records, terms: Agreement) -> Records:
    """The rows of the declared tasks, which must have declared labels."""
    tasks = records.role("task")
    rows = np.flatnonzero(recode(tasks, [task.name for task in terms.tasks]) >= 0)
    if not len(rows):
        cause = f"no row is of a task that it lists. The first is of '{tasks.names[0]}'."
        raise InputError(cause, "data.public.tasks")
    records = records.take(rows)
    labels = records.role("label")
    for row in np.flatnonzero(recode(labels, terms.row_labels or ("",)) < 0)[:1]:
        cause = f"{records.place(row)} has the label '{labels.names[labels.codes[row]]}'"
        raise InputError(f"{cause}, which it does not list", "data.public.labels")
    return records


def _moments(ranges: list[tuple[float, float]]) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The means and deviations of values that are spread evenly over these ranges."""
    means = tuple((low + high) / 2 for low, high in ranges)
    return means, tuple((high - low) / math.sqrt(12) for low, high in ranges)
