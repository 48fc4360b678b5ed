"""Finds the columns of a site's table whose values have drifted, period by period."""

import math
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from fedcl.data import Indices, Streams
from fedcl.data.own.options import FileOptions
from fedcl.data.own.terms import Agreement
from fedcl.metrics.drift import FEWEST_VALUES, Profile, drift, other_unit
from fedcl.results.site import Drift

MOST_PERIODS = 24
MOST_ROWS = 2000
"""How many of the latest periods are looked at, and how many rows of each."""


def find_drifts(streams: Streams, options: FileOptions, client: int, begun: int) -> list[Drift]:
    """Compare each recent period with the sound ones before it.

    The site's first period is compared with the federation's scale, if that was measured.
    """
    agreed = Agreement.read(streams.catalog.record.get("agreement"), "data.json")
    moments = () if options.public else zip(agreed.numeric, agreed.mean, agreed.std, strict=False)
    sizes = {
        name: math.hypot(mean, std) for name, mean, std in moments if name not in agreed.unscaled
    }
    sound: dict[str, list[Profile]] = defaultdict(list)
    found = []
    is_first = begun <= MOST_PERIODS
    for number, rows in _recent_periods(streams, client, begun).items():
        period = str(streams.catalog.tasks[number].name)
        some = rows[:: math.ceil(len(rows) / MOST_ROWS)]
        for name, values in _columns(streams, options, agreed, some).items():
            if number < (agreed.scaled_from.get(name) or 0):  # It was no input yet.
                continue
            profile = Profile.of(values)
            if change := drift(profile, sound[name]):
                found.append(Drift(period=period, column=name, change=change))
                continue
            sound[name].append(profile)
            if is_first and name in sizes and profile.size:
                size = math.sqrt(np.nanmean(values**2))
                if factor := other_unit(size, sizes[name]):
                    change = f"{factor} in the federation"
                    found.append(Drift(period=period, column=name, change=change))
        is_first = False
    return found


def _recent_periods(streams: Streams, client: int, begun: int) -> dict[int, Indices]:
    """By the number of its task, the rows of each recent period that has enough of them.

    A row that came late is trained in a later task, but is looked at with its own period.
    """
    order = streams.roster.orders[client]
    positions = range(max(begun - MOST_PERIODS, 0), begun)
    in_task = {
        order[at]: np.concatenate([streams.rows(client, at, split) for split in ("train", "test")])
        for at in positions
    }
    if periods := streams.periods:
        rows = np.concatenate(list(in_task.values()))
        codes = {name: code for code, name in enumerate(periods.names)}
        in_task = {
            task: rows[periods.codes[rows] == codes.get(str(streams.catalog.tasks[task].name))]
            for task in in_task
        }
    return {task: np.sort(rows) for task, rows in in_task.items() if len(rows) >= FEWEST_VALUES}


def _columns(
    streams: Streams, options: FileOptions, agreed: Agreement, rows: Indices
) -> dict[str, NDArray[np.float64]]:
    """Each column's values in these rows. A column of categories has 0 where it has a known one."""
    columns = {}
    if agreed.features:
        stored = streams.stored(rows)
        latest = stored[:, :, -1] if options.length else stored
        inputs = dict(zip(streams.catalog.record["columns"], latest.T, strict=True))
        for name in agreed.numeric:
            if not options.is_text_feature(name):
                columns[name] = inputs[name].astype(np.float64)
        for name, values in agreed.categories.items():
            is_known = np.sum([inputs[f"{name}={value}"] for value in values], 0) > 0
            columns[name] = np.where(is_known, np.zeros(len(rows)), np.nan)
    if (targets := streams.catalog.targets) and "shape" not in targets:
        numbers = streams.targets(rows) * targets["std"] + targets["mean"]
        columns = dict(zip(targets["names"], numbers.T, strict=True)) | columns
    return columns
