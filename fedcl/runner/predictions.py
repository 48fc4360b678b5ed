"""Writes `predictions.json`: how a simulated regression's predictions lie against the truth.

It holds counts and means, and no row's own value, because run folders and reports are passed on.
"""

from typing import Any

import numpy as np

from fedcl.core.randomness import generator
from fedcl.data import Streams
from fedcl.results import RunFolder
from fedcl.runner.saved_models import SavedModels
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.state import CoordinatorState
from fedcl.training.context import TrainingContext

MOST_CLIENTS = 20
BINS = 30
MOST_CHARTS = 4
MOST_POINTS = 150
FEWEST_ROWS = 5
"""Over time: the clients, each one's points, and the rows that a point is the mean of."""


def write_predictions(
    folder: RunFolder, resolved: ResolvedScenario, streams: Streams, state: CoordinatorState
) -> None:
    """Describe the first target's predictions on a sample of the clients' scored rows."""
    targets = resolved.layout.objective.targets
    if not (targets and resolved.layout.objective.tally):
        return
    models = SavedModels(folder.path, TrainingContext(resolved, streams))
    begun = resolved.timeline.begun(state.client_table.clock)
    drawn = generator(resolved.seed, "predicted clients").permutation(np.flatnonzero(begun))
    pairs = {
        str(resolved.roster.names[client]): client_pairs
        for client in sorted(drawn[:MOST_CLIENTS].tolist())
        if (client_pairs := _pairs(models, client, int(begun[client]))).size
    }
    if not pairs:
        return
    everyone = np.hstack(list(pairs.values()))
    edges = np.histogram_bin_edges(_rounded_range(everyone), BINS)
    counts = np.histogram2d(everyone[0], everyone[1], edges)[0].astype(np.int64)
    timed = getattr(resolved.scenario.data, "time", None)
    timed = timed or getattr(resolved.scenario.data, "window", None)
    long = [
        name
        for name, client_pairs in pairs.items()
        if timed and client_pairs.shape[1] >= 2 * FEWEST_ROWS
    ]
    record = {
        "round": state.round,
        "target": targets[0],
        "clients": len(pairs),
        "edges": edges,
        "cells": [(x, y, counts[x, y]) for x, y in np.argwhere(counts)],
        "over_time": [_course(name, pairs[name]) for name in long[:MOST_CHARTS]],
    }
    folder.write_json("predictions.json", record)


def _pairs(models: SavedModels, client: int, begun: int) -> np.ndarray:
    """The actual values above the predicted ones, for a client's scored rows in their order."""
    resolved = models.resolved
    known = range(begun)
    split = resolved.scenario.evaluation.split
    order = resolved.roster.orders[client]
    places = []
    parts = [np.empty((2, 0))]
    for position in {order[position]: position for position in known}.values():
        if len(rows := models.context.rows(client, [position], split)):
            answers = models.answer(client, position, known, rows, keep_answers=True)[1]
            parts.append(resolved.layout.objective.first_target(answers))
            places += rows.index.tolist()
    pairs = np.hstack(parts)[:, np.argsort(places)]
    finite: np.ndarray = pairs.compress(np.isfinite(pairs).all(0), 1)
    return finite


def _rounded_range(values: np.ndarray) -> list[float]:
    """The range, widened to round numbers so that its ends are no row's value."""
    low = values.min()
    high = values.max()
    step = 10 ** np.floor(np.log10((high - low) / 3 or 1))
    return [np.floor(low / step) * step, np.ceil(high / step) * step]


def _course(client: str, pairs: np.ndarray) -> dict[str, Any]:
    points = min(MOST_POINTS, pairs.shape[1] // FEWEST_ROWS)
    numbered = np.vstack([np.arange(1, pairs.shape[1] + 1), pairs])
    means = np.stack([part.mean(1) for part in np.array_split(numbered, points, 1)], 1)
    lines = dict(zip(("row", "actual", "predicted"), means, strict=True))
    return {"client": client, "rows": pairs.shape[1] // points, **lines}
