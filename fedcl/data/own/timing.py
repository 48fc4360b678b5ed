"""Which columns say when a row was recorded, and which task that puts it in."""

import logging
from dataclasses import dataclass

from fedcl.core.errors import InputError
from fedcl.data.examples import Grouping
from fedcl.data.own import groups, times
from fedcl.data.own.options import FileOptions, Period
from fedcl.data.own.tables import Table
from fedcl.data.own.terms import Agreement
from fedcl.data.own.times import Times
from fedcl.data.own.zones import without_zones

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Timing:
    """The rows' times and tasks, where they have any."""

    columns: list[str]
    """The columns that the times were read from."""
    times: Times | None
    tasks: Grouping | None
    period: Period | None
    clock: Times | None = None
    """As `Records.clock`."""


def read_timing(
    table: Table,
    task: str | None,
    options: FileOptions,
    like: Agreement | None,
    *,
    answered: bool,
    clients: Grouping | None,
) -> Timing:
    """Reads `data.time` and the `task` column. Either may stand in for the other."""
    period = None if options.period == "none" else options.period or (like.period if like else None)
    tasks = None
    used = None
    if task is not None:
        days = None
        dated = options.period != "none" and (like is None or like.period)
        if dated and times.holds_unix_times(table, task):
            days = times.days_of(times.read_times(table, [task], options)[0])
        tasks, used = groups.read_tasks(table, task, options, period, days, clients=clients)
    cuts_tasks = options.task is None and options.time and period
    ordered = options.length or (answered and options.split not in ("random", "group"))
    columns = []
    if answered or ordered:
        columns = [table.need(name, "data.time") for name in options.time or ()]
    if ordered and not columns:
        columns = [task] if task and used else only_dates(table, options, answered, like)
    if not columns:
        return Timing([], None, tasks, used)
    is_current = like is None or like.ordering > 1
    table, offsets = without_zones(table, columns) if is_current else (table, None)
    local, dated = times.read_times(table, columns, options)
    if cuts_tasks and not dated:
        raise InputError(f"'{columns[0]}' holds no dates to cut into periods", "data.period")
    if cuts_tasks:
        tasks, used = groups.read_tasks(table, columns[0], options, period, times.days_of(local))
    instants = local if offsets is None else local - offsets
    clock = local if dated and is_current and options.length else None
    return Timing(columns, instants, tasks, used, clock)


def only_dates(
    table: Table, options: FileOptions, answered: bool, like: Agreement | None = None
) -> list[str]:
    """The table's one column of dates that has no other use, if it has one.

    A run that is `like` it keeps the column that it began with, or goes on without one.
    """
    named = (
        *options.ignore,
        *options.categorical,
        *(options.features or ()),
        *options.answers,
    )
    others = [
        name for role, name in options.roles().items() if role != "task" or options.period == "none"
    ]
    found = times.date_columns(table, {*map(table.find, (*named, *others))})
    if like is not None and like.time is not None:
        kept = [name for name in found if name in map(table.find, like.time)]
        found = kept if kept or not like.time else found
    if len(found) > 1:
        raise InputError(
            f"{table.origin} has several columns of dates: {', '.join(found)}. Name the one that "
            "says when a row was recorded, so that the latest rows are the test. If none does, "
            "set data.split: random.",
            "data.time",
        )
    if found and answered:
        _log.warning("%s: the latest rows by '%s' are held out.", table.origin, found[0])
    return found
