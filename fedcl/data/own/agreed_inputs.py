"""The part of an agreement that makes inputs of rows: the columns, categories and scaling."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

from fedcl.core.errors import InputError
from fedcl.data.naming import column_key
from fedcl.data.own.closings import joined
from fedcl.data.own.groups import extended
from fedcl.data.own.moments import Key, Scale, keys_of, pooled_scales
from fedcl.data.own.options import FileOptions
from fedcl.data.own.series import GAP
from fedcl.data.own.terms import MOST_CATEGORIES, ORDERING, Agreement, Cell, Summary
from fedcl.data.period_rules import PeriodRules

Brought = Mapping[str, list[Cell]]
"""For each new task, the cells whose rows it takes."""
_NOT_INPUTS = {"files", "labels", "clients", "tasks", "rows", "digests", "changes"}


def check_alike(sites: Mapping[str, Summary]) -> None:
    """Raise InputError unless the sites' rows can be inputs of one model."""
    (first, model), *others = sites.items()
    leaks = _leaks(sites)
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
        if (len(summary.targets), summary.kind_of_targets) != (
            len(model.targets),
            model.kind_of_targets,
        ):
            cause = f"{site} has other targets than {first}"
            if "labels" in (summary.target_kind, model.target_kind):
                cause += ". If an array holds several labels, list it, as in data.label: [y]."
            raise InputError(cause, "data.target")
        columns = {column_key(name): name for name in summary.features}
        for key in sorted((columns.keys() ^ keys.keys()) - leaks)[:1]:
            has, lacks = (site, first) if key in columns else (first, site)
            raise InputError(
                f"'{(columns | keys)[key]}' is an input column at {has} and not at {lacks}. List "
                f"it under data.ignore at {has}, or, if {lacks} calls it otherwise, under "
                "data.rename there.",
                "data.features",
            )


def first_inputs(
    options: FileOptions,
    sites: Mapping[str, Summary],
    brought: Brought,
    rules: PeriodRules,
    where: str,
) -> dict[str, Any]:
    """The fields of a new run's agreement."""
    first = next(iter(sites.values()))
    leaks = _leaks(sites)
    names = {key: name for name in first.features if (key := column_key(name)) not in leaks}
    scales = _scales(options, sites, dict(enumerate(brought)))
    targets = range(len(first.targets))
    if not scales.keys() >= set(targets):
        raise InputError(f"{where} has too few training rows with a target", "data.target")
    found = _values((cell for cells in brought.values() for cell in cells), names.values())
    for name, values in found.items():
        if column_key(name) in scales:
            raise InputError(
                f"'{name}' holds numbers at some sites and text at others. If its values are "
                "categories, list it here.",
                "data.categorical",
            )
        if len(values) > MOST_CATEGORIES:
            raise InputError(f"'{name}' has over {MOST_CATEGORIES:,} categories", "data.ignore")
    # A column without a value in any training row has nothing to teach.
    features = tuple(name for key, name in names.items() if name in found or key in scales)
    if not (features or first.shape):
        raise InputError(f"{where} has no column with values to learn from", "data.features")
    categories: dict[str, tuple[str, ...]] = {name: () for name in features if name in found}
    added = _add_categories(categories, brought, 0, options)
    numeric = [name for name in features if name not in categories]
    keys = keys_of(first)[: first.channels] if first.shape else map(column_key, numeric)
    chosen = [scales.get(key, Scale(0.0, 1.0, 0)) for key in keys]
    steps = [summary.step for summary in sites.values() if summary.step]
    return {
        "defaults": 3,
        "targets": first.targets,
        **first.kind_of_targets,
        "target_mean": tuple(scales[at].mean for at in targets),
        "target_std": tuple(scales[at].std for at in targets),
        "ordering": ORDERING,
        "step": median(steps) if steps else None,
        "closed": joined(summary.closed for summary in sites.values()),
        "time": tuple(dict.fromkeys(name for s in sites.values() for name in s.time or ())),
        "shape": first.shape,
        "full_scale": first.full_scale,
        "period": first.period,
        "binary": all(summary.binary for summary in sites.values()),
        "features": features,
        "categories": categories,
        "added_inputs": tuple(entry for entry in added if entry[2] and rules.growing_inputs),
        "mean": tuple(scale.mean for scale in chosen),
        "std": tuple(scale.std for scale in chosen),
        "scaled_from": {n: s.task for n, s in zip(numeric, chosen, strict=False) if s.task != 0},
    }


def later_inputs(
    options: FileOptions,
    sites: Mapping[str, Summary],
    brought: Brought,
    earlier: Agreement,
    rules: PeriodRules,
) -> dict[str, Any]:
    """The fields of an extension. What is settled stays, so that no earlier input changes."""
    for summary in sites.values():
        if (summary.shape, summary.full_scale) != (earlier.shape, earlier.full_scale):
            raise InputError("the inputs have another shape or type than the run's", "data.path")
    kept = earlier.model_dump(exclude=_NOT_INPUTS, exclude_unset=True)
    kept["binary"] = earlier.binary and all(summary.binary for summary in sites.values())
    if earlier.defaults < 3 or not brought:
        return kept
    start = len(earlier.tasks)
    if rules.growing_inputs:
        kept["categories"] = dict(earlier.categories)
        added = _add_categories(kept["categories"], brought, start, options)
        kept["added_inputs"] = (*earlier.added_inputs, *added)
    if not earlier.unscaled:
        return kept
    # Units were compared when the run began, and each site checks its own rows from then on.
    accepting = options.model_copy(update={"scale": "accept"})
    scales = _scales(accepting, sites, dict(enumerate(brought, start)))
    mean = list(earlier.mean)
    std = list(earlier.std)
    for name in earlier.unscaled:
        scale = scales.get(column_key(name))
        if scale is not None and scale.task is not None:
            at = earlier.numeric.index(name)
            mean[at] = scale.mean
            std[at] = scale.std
            kept["scaled_from"][name] = scale.task
    return kept | {"mean": tuple(mean), "std": tuple(std)}


def _scales(
    options: FileOptions, sites: Mapping[str, Summary], tasks: Mapping[int, str]
) -> dict[Key, Scale]:
    """Only a table's standardised inputs can wait for a later task in which they vary."""
    first = next(iter(sites.values()))
    at_once: set[Key] = {*range(len(first.targets)), *map(column_key, first.targets)}
    if first.shape or not options.standardize or list(tasks.values()) == [""]:
        at_once.update(*map(keys_of, sites.values()))
    return pooled_scales(sites, tasks, at_once, options.scale == "check")


def _leaks(sites: Mapping[str, Summary]) -> set[str]:
    return {column_key(name) for summary in sites.values() for name in summary.left_out}


def _values(cells: Iterable[Cell], columns: Iterable[str]) -> dict[str, set[str]]:
    """The categories that the cells have in these columns, under the columns' agreed names."""
    names = {column_key(name): name for name in columns}
    found: dict[str, set[str]] = defaultdict(set)
    for cell in cells:
        for name, values in cell.categories.items():
            if values and column_key(name) in names:
                found[names[column_key(name)]].update(values)
    return dict(found)


def _add_categories(
    categories: dict[str, tuple[str, ...]], brought: Brought, start: int, options: FileOptions
) -> list[tuple[str, str, int]]:
    """Append each task's new values to the `categories`, and return them as `added_inputs`."""
    added = []
    for task, cells in enumerate(brought.values(), start):
        found = _values(cells, categories)
        for name, had in categories.items():
            if found.get(name, set()).difference(had):
                categories[name] = extended(had, found[name], options, "category")[:MOST_CATEGORIES]
                added += [(name, value, task) for value in categories[name][len(had) :]]
    return added
