"""From the sites' summaries to one agreement. A simulation is the case of one summary."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.naming import as_name, column_key, in_order, in_sequence
from fedcl.data.orders import MOST_TASKS
from fedcl.data.own.changes import describe_changes
from fedcl.data.own.groups import lookalikes
from fedcl.data.own.options import FileOptions
from fedcl.data.own.scale import sites_in_scale
from fedcl.data.own.series import GAP
from fedcl.data.own.terms import MOST_CATEGORIES, AgreedTask, Agreement, Cell, Summary

DIGESTS = 1 << 48
"""Digests add up modulo this, which any reader of JSON holds exactly."""


def agree(
    options: FileOptions, summaries: Mapping[str, Summary], earlier: Agreement | None
) -> Agreement:
    """Settles the columns, scaling, labels, clients and tasks.

    `earlier` keeps its columns and scaling, and gains labels, clients and tasks at the end. Its
    clients that send no summary keep their place, and changes to its rows go on the record.
    """
    sites = {site: summaries[site] for site in sorted(summaries, key=in_order)}
    _check_alike(sites)
    files = {
        f"{site}/{name}" if site else name: sha
        for site, summary in sites.items()
        for name, sha in summary.files.items()
    }
    where = ", ".join(files)[:200]
    real = "" not in sites
    absent = [str(c) for c in earlier.clients if str(c) not in sites] if earlier and real else []
    if earlier:
        files |= {n: sha for n, sha in earlier.files.items() if n.rpartition("/")[0] in absent}
    cells: dict[str, dict[str, Cell]] = defaultdict(dict)
    for summary in sites.values():
        for client, part in summary.parts.items():
            for task, cell in part.cells.items():
                cells[task][client] = cell
    every = [cell for task in cells.values() for cell in task.values()]
    if not any(cell.test for cell in every):
        raise InputError(
            f"{where} has too few rows to cut any off for testing", "data.test_fraction"
        )
    found = {label for cell in every for label in cell.labels}
    labels = _extended(earlier.labels if earlier else (), found, options, "label")
    if len(labels) == 1 and not earlier:
        raise InputError(f"every row of {where} has the label '{labels[0]}'", "data.label")
    had = tuple(map(str, earlier.clients)) if earlier else ()
    clients = _extended(had, {c for task in cells.values() for c in task}, options, "client")
    if earlier:
        names = {task.name for task in earlier.tasks}
        same = (files, labels, clients) == (earlier.files, earlier.labels, had)
        if same and cells.keys() <= names:
            return earlier
    inputs = _kept(earlier, sites) if earlier else _inputs(options, sites, where)
    # A digest that covers a column which the run does not use could never be repeated.
    used = set(map(column_key, inputs["features"]))
    wider = {c for s in sites.values() if set(map(column_key, s.features)) - used for c in s.parts}
    rows = defaultdict[str, dict[str, int]](dict)
    digests = defaultdict[str, dict[str, int]](dict)
    for task in sorted(cells):
        for client, cell in cells[task].items():
            rows[client][task] = cell.train
            digests[client][task] = 0 if client in wider else cell.digest
    changes: tuple[str, ...] = ()
    if earlier:
        for client in earlier.digests.keys() & absent:
            rows[client] = earlier.rows[client]
            digests[client] = earlier.digests[client]
        changes = (*earlier.changes, *describe_changes(earlier, rows, digests))
    tasks = _tasks(cells, labels, earlier, options, where)
    if earlier and not earlier.digests and not absent:  # It has only one digest for a task.
        changes += tuple(
            f"After task {earlier.tasks[-1].name or 0}, the rows of task {old.name or 0} changed."
            for old in earlier.tasks
            if old.digest != _digest(c for n, c in cells[old.name].items() if n in had)
        )
    return Agreement(
        **inputs,
        files=files,
        labels=labels,
        clients=tuple(map(as_name, clients)),
        tasks=tasks,
        rows=dict(sorted(rows.items())),
        digests=dict(sorted(digests.items())),
        changes=changes,
    )


def _extended(
    had: tuple[str, ...], found: Iterable[str], options: FileOptions, what: str
) -> tuple[str, ...]:
    names = (*had, *sorted(set(found) - set(had), key=in_sequence if what == "task" else in_order))
    if options.match_case is None and (pair := lookalikes(names)):
        raise InputError(
            f"the {what} '{pair[0]}' is also spelled '{pair[1]}'. Set this to false if they are "
            "one value, or to true if they are two.",
            "data.match_case",
        )
    return names


def _check_alike(sites: Mapping[str, Summary]) -> None:
    (first, model), *others = sites.items()
    leaks = {column_key(name) for summary in sites.values() for name in summary.left_out}
    keys = {column_key(name): name for name in model.features}
    for site, summary in others:
        for field, key in (("shape", "image_size"), ("full_scale", "path"), ("period", "period")):
            if (found := getattr(summary, field)) != (other := getattr(model, field)):
                raise InputError(
                    f"the {field.replace('_', ' ')} is {found} at {site} and {other} at {first}",
                    f"data.{key}",
                )
        if summary.step and model.step and not 1 / GAP < summary.step / model.step < GAP:
            cause = f"rows are {summary.step:g} apart at {site}, and {model.step:g} at {first}"
            raise InputError(cause, "data.time")
        if len(summary.targets) != len(model.targets):
            raise InputError(f"{site} has other targets than {first}", "data.target")
        columns = {column_key(name): name for name in summary.features}
        for key in sorted((columns.keys() ^ keys.keys()) - leaks)[:1]:
            has, lacks = (site, first) if key in columns else (first, site)
            raise InputError(
                f"'{(columns | keys)[key]}' is an input column at {has} and not at {lacks}. List "
                "the columns that all sites have.",
                "data.features",
            )


def _digest(cells: Iterable[Cell]) -> int:
    return sum(cell.digest for cell in cells) % DIGESTS


def _tasks(
    cells: Mapping[str, Mapping[str, Cell]],
    labels: tuple[str, ...],
    earlier: Agreement | None,
    options: FileOptions,
    where: str,
) -> tuple[AgreedTask, ...]:
    before = {task.name: task for task in earlier.tasks} if earlier else {}
    known = {name: task.known for name, task in before.items()}
    names = _extended(tuple(known), cells, options, "task")
    if len(names) > MOST_TASKS:
        raise InputError(f"there are {len(names):,} tasks, and can be {MOST_TASKS:,}", "data.task")
    if earlier and earlier.period and list(names) != sorted(names):
        raise InputError(
            f"{where} has gained {names[len(known)]}, and the run has already learned "
            f"{max(known)}. An extension may only add later periods.",
            "data",
        )
    places = {label: at for at, label in enumerate(labels)}
    tasks = []
    for name in names:
        task_cells = cells.get(name, {}).values()
        if name not in before and not any(cell.train for cell in task_cells):
            raise InputError(f"task {name} has no training rows in {where}", "data.task")
        found = {places[label] for cell in task_cells for label in cell.labels}
        held = tuple(sorted(found.union(before[name].labels if name in before else ())))
        if name in before and held and held[-1] >= known[name]:
            cause = f"task {name} has gained the label '{labels[held[-1]]}' in {where}"
            raise InputError(f"{cause}. A new label may only come with a new task.", "data")
        width = max(known.get(name, len(labels)), max(held, default=-1) + 1)
        tasks.append(AgreedTask(name=name, labels=held, known=width, digest=_digest(task_cells)))
    return tuple(tasks)


def _kept(earlier: Agreement, sites: Mapping[str, Summary]) -> dict[str, Any]:
    for summary in sites.values():
        if (summary.shape, summary.full_scale) != (earlier.shape, earlier.full_scale):
            raise InputError("the inputs have another shape or type than the run's", "data.path")
    kept = earlier.model_dump(
        exclude={"files", "labels", "clients", "tasks", "rows", "digests", "changes"}
    )
    return kept | {"binary": earlier.binary and all(s.binary for s in sites.values())}


def _inputs(options: FileOptions, sites: Mapping[str, Summary], where: str) -> dict[str, Any]:
    first = next(iter(sites.values()))
    leaks = {column_key(name) for summary in sites.values() for name in summary.left_out}
    names = {key: name for name in first.features if (key := column_key(name)) not in leaks}
    values: dict[str, set[str]] = defaultdict(set)
    for summary in sites.values():
        for name, listed in summary.categories.items():
            if column_key(name) in names:
                values[names[column_key(name)]].update(listed)
    moments = _moments(sites, options.scale == "check")
    if not moments.keys() >= set(range(len(first.targets))):
        raise InputError(f"{where} has too few training rows with a target", "data.target")
    for name, found in values.items():
        if column_key(name) in moments:
            raise InputError(
                f"'{name}' holds numbers at some sites and text at others. If its values are "
                "categories, list it here.",
                "data.categorical",
            )
        if len(found) > MOST_CATEGORIES:
            raise InputError(f"'{name}' has over {MOST_CATEGORIES:,} categories", "data.ignore")
    categories = {
        n: _extended((), found, options, "category") for n, found in values.items() if found
    }
    # A column without a value in any training row has nothing to teach.
    features = tuple(n for key, n in names.items() if n in categories or key in moments)
    if not (features or first.shape):
        raise InputError(f"{where} has no column with values to learn from", "data.features")
    numeric = [column_key(name) for name in features if name not in categories]
    keys = [str(channel) for channel in range(first.channels)] if first.shape else numeric
    steps = [summary.step for summary in sites.values() if summary.step]
    return {
        "defaults": 2,
        "targets": first.targets,
        "target_mean": tuple(moments[at][0] for at in range(len(first.targets))),
        "target_std": tuple(moments[at][1] for at in range(len(first.targets))),
        "step": median(steps) if steps else None,
        "shape": first.shape,
        "full_scale": first.full_scale,
        "period": first.period,
        "binary": all(summary.binary for summary in sites.values()),
        "features": features,
        "categories": {name: categories[name] for name in features if name in categories},
        "mean": tuple(moments.get(key, (0.0, 1.0))[0] for key in keys),
        "std": tuple(moments.get(key, (0.0, 1.0))[1] for key in keys),
    }


def _moments(sites: Mapping[str, Summary], check: bool) -> dict[str | int, tuple[float, float]]:
    """The mean and spread of each column by its key, and of each target by its number.

    `fsum` is exact, so the clients' order does not matter.
    """
    found: dict[str | int, dict[str, NDArray[np.float64]]] = defaultdict(dict)
    for site, summary in sites.items():
        names = map(str, range(summary.channels)) if summary.shape else summary.numeric
        keys: list[str | int] = [*map(column_key, names), *range(len(summary.targets))]
        table = np.array([(p.count, p.mean, p.squares) for p in summary.parts.values()])
        for at, key in enumerate(keys):
            found[key][site] = table[:, :, at]
    moments = {}
    for key, blocks in found.items():
        pooled = {site: _pooled(block) for site, block in blocks.items()}
        sizes = {
            site: math.hypot(*moments) for site, moments in pooled.items() if moments and moments[1]
        }
        name = summary.targets[key] if isinstance(key, int) else key
        odd = sizes.keys() - sites_in_scale(name, sizes) if check and not summary.shape else set()
        if both := _pooled(np.concatenate([b for site, b in blocks.items() if site not in odd])):
            # A constant column is only centred. Rounding may leave it a spread that is not 0.
            mean, std = both
            is_target = isinstance(key, int)
            unit = 1 if is_target else summary.full_scale
            moments[key] = mean, std if std > 1e-13 * abs(mean) else unit
    return moments


def _pooled(parts: NDArray[np.float64]) -> tuple[float, float] | None:
    count, means, squares = parts.T
    if not (total := math.fsum(count)):
        return None
    mean = math.fsum(count * means) / total
    return mean, math.sqrt(math.fsum(squares + count * (means - mean) ** 2) / total)
