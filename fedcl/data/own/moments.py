"""The means and spreads that scale a user's columns. They come from the earliest rows alone, so
that a simulation scales as the deployment did that had no later ones."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fedcl.data.catalog import Indices
from fedcl.data.holdings import Shares
from fedcl.data.naming import column_key, in_sequence
from fedcl.data.own.readiness import real_periods
from fedcl.data.own.records import Records
from fedcl.data.own.scale import sites_in_scale
from fedcl.data.own.terms import Moments, Summary

Figures = NDArray[np.float64]
"""Counts, means and sums of squared deviations, along the first axis."""
Key = str | int
"""A column's key, a channel's number as text, or a target's number."""
UNUSED = 1e30
"""The spread of a column that has not varied yet. Whatever the column holds, its input is 0."""


def earliest_moments(
    records: Records, rows: Indices, sizes: Mapping[str, int], least: int
) -> tuple[Moments, Moments | None]:
    """One client's moments, up to the first period in which each column has `least` values.

    For columns that are constant until then, the second result goes on until they vary.
    """
    periods = records.role("task")
    shares = Shares.of(rows, periods.codes[rows], len(periods.names))
    codes = {name: code for code, name in enumerate(periods.names)}
    width = records.values.shape[1] + len(records.target_names)
    total = np.zeros((3, width))
    stages = np.zeros((2, 3, width))
    until = np.full((2, width), "", object)
    real = real_periods(sizes)
    for period in sorted(sizes, key=in_sequence):
        total = _merged(total, _measured(records, shares[codes[period]]))
        if period not in real:
            continue
        has_first = stages[0, 0] > 0
        is_open = has_first & ~_varies(stages[0]) & (stages[1, 0] == 0)
        enough = total[0] >= stages[0, 0] + max(least, 1)
        for stage, due in enumerate((~has_first & enough, is_open & enough & _varies(total))):
            stages[stage][:, due] = total[:, due]
            until[stage, due] = period
        if (_varies(stages[0]) | _varies(stages[1])).all():
            break
    first, varied = (
        Moments(
            count=stage[0].astype(int).tolist(),
            mean=stage[1].tolist(),
            squares=stage[2].tolist(),
            until=tuple(last),
        )
        for stage, last in zip(stages, until, strict=True)
    )
    return first, varied if any(varied.count) else None


@dataclass(frozen=True)
class Scale:
    """A column's mean and spread."""

    mean: float
    std: float
    task: int | None
    """The task whose rows settled them. None for a column that has not varied yet."""


def pooled_scales(
    sites: Mapping[str, Summary], tasks: Mapping[int, str], at_once: Collection[Key], check: bool
) -> dict[Key, Scale]:
    """Scale each column that has values by the first of the `tasks` in which it varies.

    The columns `at_once` need not vary. With `check`, a site in another unit is left out.
    """
    found: dict[Key, list[tuple[str, list[tuple[str, Figures]]]]] = defaultdict(list)
    for site, summary in sites.items():
        for part in summary.parts.values():
            tables = [np.array([stage.count, stage.mean, stage.squares]) for stage in part.stages]
            for at, key in enumerate(keys_of(summary)):
                stages = [
                    (stage.until[at] if stage.until else "", table[:, at])
                    for stage, table in zip(part.stages, tables, strict=True)
                    if stage.count[at]
                ]
                if stages:
                    found[key].append((site, stages))
    scales = {}
    for key, clients in found.items():
        if check and not summary.shape:
            name = summary.targets[key] if isinstance(key, int) else key
            odd = _out_of_scale(name, [(site, stages[0][1]) for site, stages in clients])
            clients = [(site, stages) for site, stages in clients if site not in odd]
        unit = 1 if isinstance(key, int) else summary.full_scale
        scale = _first_scale([stages for _, stages in clients], tasks, key in at_once)
        scales[key] = replace(scale, std=scale.std or unit)  # A constant column is only centred.
    return scales


def keys_of(summary: Summary) -> list[Key]:
    """What each of a summary's moments is of."""
    names = map(str, range(summary.channels)) if summary.shape else summary.numeric
    return [*map(column_key, names), *range(len(summary.targets))]


def _first_scale(
    clients: list[list[tuple[str, Figures]]], tasks: Mapping[int, str], at_once: bool
) -> Scale:
    order = {until: in_sequence(until) for stages in clients for until, _ in stages}
    mean = 0.0
    reached: set[str] = set()
    for at, task in tasks.items():
        now = {until for until, key in order.items() if not until or key <= in_sequence(task)}
        if now <= reached:
            continue
        reached |= now
        known = ([figures for until, figures in stages if until in reached] for stages in clients)
        mean, std = _pooled([figures[-1] for figures in known if figures])
        if std or at_once:
            return Scale(mean, std, at)
    if at_once:  # No site has ten values of it in the tasks so far.
        return Scale(*_pooled([stages[0][1] for stages in clients]), min(tasks))
    return Scale(mean, UNUSED, None)


def _out_of_scale(name: str, clients: Sequence[tuple[str, Figures]]) -> set[str]:
    by_site = defaultdict(list)
    for site, figures in clients:
        by_site[site].append(figures)
    pooled = {site: _pooled(figures) for site, figures in by_site.items()}
    sizes = {site: math.hypot(mean, std) for site, (mean, std) in pooled.items() if std}
    return sizes.keys() - sites_in_scale(name, sizes)


def _pooled(parts: Sequence[Figures]) -> tuple[float, float]:
    """The mean and the spread. `fsum` is exact, so the clients' order does not matter."""
    count, means, squares = np.array(parts).T
    total = math.fsum(count)
    mean = math.fsum(count * means) / total
    std = math.sqrt(math.fsum(squares + count * (means - mean) ** 2) / total)
    # Rounding may leave a constant column a spread that is not 0.
    return mean, std if std > 1e-13 * abs(mean) else 0.0


def _varies(figures: Figures) -> NDArray[np.bool_]:
    count, mean, squares = figures
    varies: NDArray[np.bool_] = squares > count * (1e-13 * mean) ** 2
    return varies


def _measured(records: Records, rows: Indices) -> Figures:
    """The moments of these rows, for each channel and then for each target."""
    tables = [records]
    if records.targets is not None:
        tables.append(replace(records, values=records.targets))
    found = []
    for table in tables:
        total = np.zeros((3, table.values.shape[1]))
        for _, block in table.blocks(rows):
            absent = np.isnan(block)
            block[absent] = 0
            count = block.shape[0] * block.shape[2] - absent.sum((0, 2))
            centre = block.sum((0, 2)) / np.maximum(count, 1)
            block -= centre[:, None]
            block[absent] = 0
            total = _merged(total, np.stack([count, centre, (block * block).sum((0, 2))]))
        found.append(total)
    return np.hstack(found)


def _merged(first: Figures, second: Figures) -> Figures:
    """By the rule of Chan et al. (1979), which a large mean does not disturb."""
    count, mean, squares = first
    more, centre, more_squares = second
    share = more / np.maximum(count + more, 1)
    between = (centre - mean) ** 2 * count * share
    return np.stack(
        [count + more, mean + (centre - mean) * share, squares + (more_squares + between)]
    )
