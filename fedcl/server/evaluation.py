"""Who is scored and measured after a round, and the table rows that come of it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from fedcl.client.messages import EvalRequest, EvalResults, ResourceRequest, TaskScore
from fedcl.data import Indices
from fedcl.data.examples import Mask
from fedcl.evaluation.population import PopulationRequest, PopulationScores
from fedcl.evaluation.resources import why_no_features
from fedcl.metrics.continual import mean
from fedcl.metrics.totals import FinalTotals
from fedcl.objectives.final import add_up, counted_sorts
from fedcl.results import mean_score
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import Runtime
from fedcl.server.state import CoordinatorState

MANY_CLIENTS = 4096
"""More clients than this are scored as arrays, where they share one model."""


class Evaluated(NamedTuple):
    """What comes of scoring the clients after a round."""

    rows: Iterable[tuple[Any, ...]]
    score: float | None
    """The round's score, if every client was due and answered."""
    classified: dict[str, FinalTotals]
    """By scored model, after the last round."""


class Scoring:
    """The scores that are due after a round. After the `last` round, every client's are.

    `among` limits it to a sample of the clients.
    """

    def __init__(
        self,
        resolved: ResolvedScenario,
        state: CoordinatorState,
        last: bool,
        among: Mask | None = None,
    ) -> None:
        self._resolved = resolved
        self._state = state
        timeline = resolved.timeline
        table = state.client_table
        every = resolved.scenario.evaluation.every
        untrained = state.round == 0
        self._stage = timeline.finished(table.clock)
        self._begun = timeline.begun(table.clock)
        self._boundary = (self._stage > table.stage) | untrained
        regular = every == "round" or (isinstance(every, int) and state.round % every == 0)
        due = np.full(resolved.clients, last or regular) | (self._boundary & (every != "end"))
        if not resolved.tells_figures:  # Private sites score each task once, with noise.
            due[:] = last and resolved.has_noisy_scores
        if among is not None:
            due &= among
        self._everyone = bool(due.all())
        # At a boundary the next task is scored too, and the untrained model is scored on all.
        ahead = timeline.tasks if untrained else np.minimum(self._stage + 1, timeline.tasks)
        self._upto = np.where(self._boundary, ahead, self._begun)
        # The final counts cover the tasks that `final` does, and so not the one scored ahead.
        counts = last and resolved.tells_figures and bool(counted_sorts(resolved.layout.objective))
        self._counted = np.where(self._boundary, self._stage, self._begun) * counts
        self._asked = np.flatnonzero(due & (self._upto > 0))
        self._weights = state.weights if "global" in resolved.models else {}

    def run(self, runtime: Runtime) -> Evaluated:
        """Ask the clients, and wait for their answers."""
        if not len(self._asked):
            return Evaluated([], None, {})
        if len(self._asked) > MANY_CLIENTS and self._resolved.models == ("global",):
            many = PopulationRequest(
                clients=self._asked,
                begun=self._begun[self._asked],
                upto=self._upto[self._asked],
                counted=self._counted[self._asked],
                weights=self._weights,
                met=tuple(self._state.met),
            )
            if found := runtime.score_population(many):
                rows = _population_rows(
                    self._resolved,
                    self._state.round,
                    many,
                    found,
                    stage=self._stage,
                    boundary=self._boundary,
                )
                return _of_population(self._resolved, many, found, rows, self._everyone)
        return self.read(runtime.evaluate(self.requests))

    @cached_property
    def requests(self) -> list[EvalRequest]:
        """One for each client that is due."""
        met = tuple(self._state.met)
        return [
            EvalRequest(
                client=client,
                begun=int(self._begun[client]),
                upto=int(self._upto[client]),
                models=self._resolved.models,
                weights=self._weights,
                met=met,
                counted=int(self._counted[client]),
            )
            for client in self._asked.tolist()
        ]

    def read(self, results: EvalResults) -> Evaluated:
        """What comes of the answers to `requests`."""
        resolved = self._resolved
        rows = []
        headline = []
        counted: dict[str, set[int]] = {model: set() for model in resolved.models}
        everyone = self._everyone
        for request, scores in zip(self.requests, results.scores, strict=True):
            client = request.client
            everyone &= bool(scores) or client in self._state.retired
            for score in scores:
                rows.append(self._row(client, score))
                if score.model == resolved.models[0] and score.position < request.begun:
                    headline.append((client, score.score))
                if score.position < request.counted and score.examples:
                    counted[score.model].add(client)
        classified = {}
        for model, clients in counted.items():
            if clients:
                counts = [each for each in results.counts if each.model == model]
                classified[model] = add_up(resolved.layout.objective, counts, len(clients))
        return Evaluated(rows, mean_score(headline) if everyone else None, classified)

    def _row(self, client: int, score: TaskScore) -> tuple[Any, ...]:
        resolved = self._resolved
        task = resolved.catalog.tasks[resolved.roster.orders[client][score.position]]
        return (
            self._state.round,
            resolved.roster.names[client],
            int(self._stage[client]),
            int(self._boundary[client]),
            score.position + 1,
            task.name,
            score.model,
            resolved.scenario.evaluation.split,
            score.score,
            score.examples,
        )


def _of_population(
    resolved: ResolvedScenario,
    request: PopulationRequest,
    found: PopulationScores,
    rows: Iterable[tuple[Any, ...]],
    everyone: bool,
) -> Evaluated:
    places = found.places
    scored = found.examples > 0
    begun = scored & (found.positions < request.begun[places])
    tasks = np.bincount(places[begun])
    totals = np.bincount(places[begun], found.scores[begun])
    score = mean((totals[tasks > 0] / tasks[tasks > 0]).tolist()) if everyone else None
    counted = np.bincount(places[scored & (found.positions < request.counted[places])])
    clients = int(np.count_nonzero(counted))
    classified = {}
    if clients:
        classified["global"] = add_up(resolved.layout.objective, found.counts, clients)
    return Evaluated(rows, score, classified)


def _population_rows(
    resolved: ResolvedScenario,
    round: int,
    request: PopulationRequest,
    found: PopulationScores,
    *,
    stage: Indices,
    boundary: Mask,
) -> Iterator[tuple[Any, ...]]:
    tasks = [task.name for task in resolved.catalog.tasks]
    split = resolved.scenario.evaluation.split
    for start in range(0, len(found.places), MANY_CLIENTS):
        part = slice(start, start + MANY_CLIENTS)
        clients = request.clients[found.places[part]]
        examples = found.examples[part]
        yield from zip(
            repeat(round),
            map(resolved.roster.names.__getitem__, clients.tolist()),
            stage[clients].tolist(),
            boundary[clients].astype(int).tolist(),
            (found.positions[part] + 1).tolist(),
            map(tasks.__getitem__, found.tasks[part].tolist()),
            repeat("global"),
            repeat(split),
            np.ma.masked_where(examples == 0, found.scores[part]).tolist(),
            examples.tolist(),
        )


def measure(
    resolved: ResolvedScenario, state: CoordinatorState, runtime: Runtime
) -> list[tuple[Any, ...]]:
    """A row for each task that has just ended, of each client that has ever trained."""
    table = state.client_table
    roster = resolved.roster
    stage = resolved.timeline.finished(table.clock)
    due = np.flatnonzero((stage > table.stage) & (table.position >= 0)).tolist()
    if not (due and resolved.tells_figures):
        return []
    wanted = "trace_overlap" in resolved.scenario.evaluation.asked
    possible = wanted and not why_no_features(resolved.layout, resolved.capabilities)
    model = resolved.models[0] if possible else None
    weights = state.weights if model == "global" else {}
    requests = [
        ResourceRequest(client, position, model, weights)
        for client in due
        for position in range(table.stage[client], stage[client])
    ]
    rows = []
    for asked, used in zip(requests, runtime.measure(requests), strict=True):
        if used is None:
            continue
        task = resolved.catalog.tasks[roster.orders[asked.client][asked.position]].name
        rows.append(
            (
                state.round,
                roster.names[asked.client],
                asked.position + 1,
                task,
                used.parameters,
                used.model_bytes,
                used.state_bytes,
                used.stored_bytes,
                used.data_bytes,
                used.operations,
                used.pass_operations,
                " ".join(map(str, used.curve)),
                used.trace_overlap,
            )
        )
    return rows
