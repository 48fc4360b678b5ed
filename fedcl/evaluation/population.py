"""Scores the global model for very many clients at once, with arrays in place of requests."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.data.cuts import ranks, runs
from fedcl.data.orders import scored_positions
from fedcl.evaluation.scoring import row_scores
from fedcl.methods.context import Rows
from fedcl.objectives.final import FinalCounts, StatisticSums
from fedcl.training.context import TrainingContext
from fedcl.training.net import alone


@dataclass(frozen=True)
class PopulationRequest:
    """What an `EvalRequest` for the global model says, with an entry for each client."""

    clients: Indices
    begun: Indices
    upto: Indices
    counted: Indices
    weights: Tensors
    met: tuple[int, ...]


class PopulationScores(NamedTuple):
    """The arrays have an entry for each scored task of each client, in that order."""

    places: Indices
    """The client's place in the request."""
    positions: Indices
    tasks: Indices
    scores: NDArray[np.float64]
    examples: Indices
    counts: list[FinalCounts]


@torch.no_grad()
def score_population(context: TrainingContext, request: PopulationRequest) -> PopulationScores:
    """The same scores and counts as the clients' own requests would get."""
    places, positions, tasks, slots, closed = _scored_tasks(context, request)
    split = context.resolved.scenario.evaluation.split
    objective = context.objective
    owners = request.clients[places]
    parts = []
    for task in np.unique(tasks).tolist():
        of_task = np.flatnonzero(tasks == task)
        rows, sizes = context.streams.shares(task, split).gather(owners[of_task])
        parts.append(np.stack([rows, of_task[runs(sizes)]]))
    rows, entries = np.hstack(parts)
    examples = np.bincount(entries, minlength=len(places))
    totals: NDArray[Any] = np.zeros(len(places))
    counted = positions < request.counted[places]
    counts = list[FinalCounts]()
    if len(rows):
        weights = alone(context.layout.initial() | request.weights)
        statistics: dict[int, Tensor] = {}
        scores, *answers = row_scores(
            context,
            context.capabilities.predict,
            weights,
            Rows(rows[None], tasks[entries][None]),
            closed=closed,
            slot=slots[entries][None],
            keep_answers=bool(counted.any() and objective.tally),
            group=np.where(counted[entries] & objective.has_statistics, 0, -1)[None],
            statistics=statistics,
        )
        totals = np.bincount(entries, scores[0], len(places))
        if objective.tally and counted[entries].any():
            predicted = np.stack([entries, *(answer[0] for answer in answers)])
            clients = np.where(counted, places, -1)
            counts.append(objective.tally.count("global", predicted, clients, context.catalog))
        counts += [StatisticSums.of("global", sums) for sums in statistics.values()]
    means = np.array(list(map(objective.mean_score, (totals / np.maximum(examples, 1)).tolist())))
    return PopulationScores(
        places=places,
        positions=positions,
        tasks=tasks,
        scores=means,
        examples=examples,
        counts=counts,
    )


def _scored_tasks(
    context: TrainingContext, request: PopulationRequest
) -> tuple[Indices, Indices, Indices, Indices, Tensor | None]:
    """Each entry's place, position, task and slot among the logit masks, and those masks."""
    clients = request.clients.tolist()
    stages = dict[tuple[tuple[int, ...], int, int], int]()
    orders = map(context.roster.orders.__getitem__, clients)
    keys = zip(orders, request.begun.tolist(), request.upto.tolist(), strict=True)
    stage = np.array([stages.setdefault(key, len(stages)) for key in keys])
    entries = []
    lengths = []
    masks = dict[int, tuple[int, Tensor]]()
    _, firsts = np.unique(stage, return_index=True)
    for (order, begun, upto), place in zip(stages, firsts, strict=True):
        positions = scored_positions(order, begun, upto)
        lengths.append(len(positions))
        for position in positions:
            mask = context.closed(clients[place], range(max(begun, position + 1)), request.met)
            slot = 0 if mask is None else masks.setdefault(id(mask), (len(masks) + 1, mask))[0]
            entries.append((position, order[position], slot))
    places = runs(np.array(lengths)[stage])
    starts = np.cumsum(lengths) - lengths
    position, task, slot = np.array(entries)[starts[stage][places] + ranks(places)].T
    known = [mask for _, mask in masks.values()]
    closed = torch.stack([torch.zeros_like(known[0]), *known]) if known else None
    return places, position, task, slot, closed
