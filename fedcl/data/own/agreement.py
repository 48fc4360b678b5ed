"""From the sites' summaries to one agreement. A simulation is the case of one summary."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fedcl.core.errors import InputError
from fedcl.data.naming import as_name, column_key, in_order, in_sequence
from fedcl.data.orders import MOST_TASKS
from fedcl.data.own import changes
from fedcl.data.own.agreed_inputs import check_alike, first_inputs, later_inputs
from fedcl.data.own.groups import extended
from fedcl.data.own.masks import has_void
from fedcl.data.own.options import FileOptions
from fedcl.data.own.readiness import Opening, open_periods
from fedcl.data.own.terms import DIGESTS, AgreedTask, Agreement, Cell, Summary
from fedcl.data.period_rules import PeriodRules

Cells = dict[str, dict[str, Cell]]
"""By period and client."""
SetAside = Mapping[str, Mapping[str, int]]
"""By client and period, the digest of rows that must not be used."""


@dataclass(frozen=True)
class Outcome:
    """An agreement, and a sentence for each period that waits. Without a task there is none."""

    agreement: Agreement | None
    waiting: tuple[str, ...] = ()


def agree(
    options: FileOptions,
    summaries: Mapping[str, Summary],
    earlier: Agreement | None,
    rules: PeriodRules,
    *,
    retired: Collection[str] = (),
    set_aside: SetAside | None = None,
) -> Outcome:
    """Settles the columns, scaling, labels, clients and tasks.

    `earlier` keeps what it has, and gains the periods that are ready, with their labels, categories
    and clients. Its clients that send no summary keep their place, and changes to its rows go on
    the record. The `retired` are no part of a quorum.
    """
    sites = {site: summaries[site] for site in sorted(summaries, key=in_order)}
    check_alike(sites)
    real = "" not in sites
    had = tuple(map(str, earlier.clients)) if earlier else ()
    absent = [client for client in had if real and client not in sites]
    files = _files(sites, earlier, absent)
    where = ", ".join(files)[:200]
    cells = _cells(sites)
    aside = _still_aside(cells, earlier, set_aside or {})
    dated = next(iter(sites.values())).period is not None
    opening = _opening(cells, aside, earlier, rules, dated=dated, absent=absent, retired=retired)
    old = [task.name for task in earlier.tasks] if earlier else []
    names = extended(old, opening.periods, options, "task", order=opening.periods.index)
    if not names:
        return Outcome(None, opening.waiting)
    if len(names) > MOST_TASKS:
        raise InputError(f"there are {len(names):,} tasks, and can be {MOST_TASKS:,}", "data.task")

    homes = _homes(cells, opening.periods, earlier)
    clients = had
    if opening.periods or not dated:
        clients = _clients(sites, homes, names, had, options)
    # What real sites say of their earlier rows goes on the record with the next period.
    is_settled = earlier and (files == earlier.files or (real and earlier.has_tasks))
    if is_settled and not opening.periods and clients == had:
        return Outcome(earlier, opening.waiting)
    cells = {
        period: {client: cell for client, cell in cells[period].items() if client in clients}
        for period in sorted(homes)
    }
    if not earlier and not any(cell.test for found in cells.values() for cell in found.values()):
        cause = f"{where} has too few rows to cut any off for testing"
        if dated:
            raise InputError(f"{cause} in a client's period. Make it longer.", "data.period")
        raise InputError(cause, "data.test_fraction")
    brought = _brought(cells, homes, aside, old, opening.periods)
    late = {
        label for s in sites.values() for part in s.parts.values() for label in part.late_labels
    }
    masks = next(iter(sites.values())).target_kind == "masks"
    labels, tasks = _labels_and_tasks(
        cells, brought, late, earlier, options=options, where=where, masks=masks
    )
    if earlier:
        inputs = later_inputs(options, sites, brought, earlier, rules)
    else:
        inputs = first_inputs(options, sites, brought, rules, where)

    fields: dict[str, Any] = inputs | _rows(sites, cells, inputs["features"], earlier, absent)
    if earlier and (opening.periods or clients != had):
        fields["past"] = len(old) if opening.periods and rules.in_step else 0
    if aside or (earlier and earlier.set_aside):
        fields["set_aside"] = aside
    agreed = Agreement(
        **fields, files=files, labels=labels, clients=tuple(map(as_name, clients)), tasks=tasks
    )
    sentences = [*earlier.changes, *changes.of_rows(earlier, agreed)] if earlier else []
    if earlier and not earlier.digests and not absent:  # It has only one digest for a task.
        sentences += [
            f"After task {old[-1] or 0}, the rows of task {task.name or 0} changed."
            for task in earlier.tasks
            if task.digest != _digest(c for n, c in cells.get(task.name, {}).items() if n in had)
        ]
    sentences += changes.of_periods(earlier, agreed, homes)
    return Outcome(agreed.model_copy(update={"changes": tuple(sentences)}), opening.waiting)


def _files(
    sites: Mapping[str, Summary], earlier: Agreement | None, absent: list[str]
) -> dict[str, str]:
    files = {
        f"{site}/{name}" if site else name: sha
        for site, summary in sites.items()
        for name, sha in summary.files.items()
    }
    if earlier:
        files |= {n: sha for n, sha in earlier.files.items() if n.rpartition("/")[0] in absent}
    return files


def _cells(sites: Mapping[str, Summary]) -> Cells:
    cells: Cells = defaultdict(dict)
    for summary in sites.values():
        for client, part in summary.parts.items():
            for period, cell in part.cells.items():
                cells[period][client] = cell
    return dict(cells)


def _still_aside(
    cells: Cells, earlier: Agreement | None, more: SetAside
) -> dict[str, dict[str, int]]:
    """The rows that are set aside, without those that have changed since."""
    aside: dict[str, dict[str, int]] = {}
    for given in (earlier.set_aside if earlier else {}, more):
        for client, periods in given.items():
            for period, digest in periods.items():
                cell = cells.get(period, {}).get(client)
                if cell is None or cell.digest == digest:
                    aside.setdefault(client, {})[period] = digest
    return aside


def _opening(
    cells: Cells,
    aside: SetAside,
    earlier: Agreement | None,
    rules: PeriodRules,
    *,
    dated: bool,
    absent: list[str],
    retired: Collection[str],
) -> Opening:
    """Tasks that are mere names have no order in time, so a run begins with all of them."""
    if earlier is None and not dated:
        return Opening(tuple(sorted(cells, key=in_sequence)))
    rows: dict[str, dict[str, int]] = defaultdict(dict)
    passed = set()
    for period, found in cells.items():
        for client, cell in found.items():
            rows[client][period] = cell.train
        if all(period in aside.get(client, ()) for client in found):
            passed.add(period)
    tasks = []
    if earlier:
        tasks = [task.name for task in earlier.tasks]
        passed.update(*earlier.rows.values())
        rows |= {client: earlier.rows.get(client, {}) for client in absent}
    members = {client: counts for client, counts in rows.items() if client not in retired}
    return open_periods(members, tasks, passed, rules, dated=dated)


def _homes(cells: Cells, opened: tuple[str, ...], earlier: Agreement | None) -> dict[str, str]:
    """For each period that does not wait, the task that takes its rows. That of a period which
    was passed over in an earlier extension is not known, and is empty."""
    homes = {}
    following = None
    for period in sorted(cells, key=in_sequence, reverse=True):
        following = period if period in opened else following
        if following is not None:
            homes[period] = following
    if earlier:
        homes |= {p: "" for periods in earlier.rows.values() for p in periods if p in cells}
        homes |= {task.name: task.name for task in earlier.tasks if task.name in cells}
    return homes


def _clients(
    sites: Mapping[str, Summary],
    homes: Mapping[str, str],
    tasks: tuple[str, ...],
    had: tuple[str, ...],
    options: FileOptions,
) -> tuple[str, ...]:
    """New clients are numbered by their first task, as if each had joined with it."""
    places = {task: at for at, task in enumerate(tasks)}
    first = {
        client: min((places.get(homes[p], 0) for p in part.cells if p in homes), default=len(tasks))
        for summary in sites.values()
        for client, part in summary.parts.items()
    }
    # A real site takes part once it has asked to. A simulation knows a client by its rows alone.
    found = [client for client, at in first.items() if at < len(tasks) or client in sites]
    return extended(had, found, options, "client", order=lambda c: (first[c], in_order(c)))


def _brought(
    cells: Cells, homes: Mapping[str, str], aside: SetAside, old: list[str], opened: tuple[str, ...]
) -> dict[str, list[Cell]]:
    """For each new task, the cells whose rows it takes.

    Earlier periods may have gained rows, so the first new task is also brought theirs. Those list
    no training rows, since it is not known which of them are late.
    """
    brought: dict[str, list[Cell]] = {task: [] for task in opened}
    for period, found in cells.items() if opened else ():
        usable = [cell for client, cell in found.items() if period not in aside.get(client, ())]
        if homes[period] in opened:
            brought[homes[period]] += usable
        elif old:
            brought[opened[0]] += [cell.model_copy(update={"train": 0}) for cell in usable]
    return brought


def _labels_and_tasks(
    cells: Cells,
    brought: Mapping[str, list[Cell]],
    late: set[str],
    earlier: Agreement | None,
    *,
    options: FileOptions,
    where: str,
    masks: bool,
) -> tuple[tuple[str, ...], tuple[AgreedTask, ...]]:
    """Labels are numbered by the task that brings them, so later tasks move no output."""
    labels = earlier.labels if earlier else ()
    tasks = [
        task.model_copy(update={"digest": _digest(cells.get(task.name, {}).values())})
        for task in (earlier.tasks if earlier else ())
    ]
    if earlier and not earlier.has_tasks:
        gained = {label for cell in cells[""].values() for label in cell.labels} - set(labels)
        if gained:
            cause = f"{where} has gained the label '{min(gained)}'"
            raise InputError(f"{cause}. A new label may only come with a new task.", "data")
    for name, found in brought.items():
        if not any(cell.train for cell in found):
            raise InputError(f"task {name} has no training rows in {where}", "data.task")
        held = late | {
            label
            for cell in found
            for label in cell.labels
            if cell.train or not earlier or label not in labels
        }
        late = set()
        labels = extended(labels, held, options, "label")
        tasks.append(
            AgreedTask(
                name=name,
                labels=tuple(at for at, label in enumerate(labels) if label in held),
                known=len(labels),
                digest=_digest(cells[name].values()),
            )
        )
    if masks and options.ignored_class == "auto" and has_void(list(map(int, labels))):
        cause = f"255 is a class in some masks of {where}, and may mark what to ignore in others"
        raise InputError(f"{cause}. Set this to 255, or to none.", "data.ignored_class")
    if len(labels) == 1 and not earlier:
        raise InputError(f"every row of {where} has the label '{labels[0]}'", "data.label")
    return labels, tuple(tasks)


def _rows(
    sites: Mapping[str, Summary],
    cells: Cells,
    features: Iterable[str],
    earlier: Agreement | None,
    absent: list[str],
) -> dict[str, Any]:
    """The agreement's `rows` and `digests`."""
    # A digest that covers a column which the run does not use could never be repeated.
    used = set(map(column_key, features))
    wider = {c for s in sites.values() if set(map(column_key, s.features)) - used for c in s.parts}
    rows = defaultdict[str, dict[str, int]](dict)
    digests = defaultdict[str, dict[str, int]](dict)
    for period, found in cells.items():
        for client, cell in found.items():
            rows[client][period] = cell.train
            digests[client][period] = 0 if client in wider else cell.digest
    if earlier:
        for client in earlier.digests.keys() & absent:
            rows[client] = earlier.rows[client]
            digests[client] = earlier.digests[client]
    return {"rows": dict(sorted(rows.items())), "digests": dict(sorted(digests.items()))}


def _digest(cells: Iterable[Cell]) -> int:
    return sum(cell.digest for cell in cells) % DIGESTS
