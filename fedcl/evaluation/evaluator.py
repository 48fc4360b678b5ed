"""Turns exams into scores, and clients' states into their final models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedcl.client.messages import EvalRequest, EvalResults, ScoredModel, TaskScore
from fedcl.client.round import ClientRound, ClientState
from fedcl.client.worker import Worker
from fedcl.core.tensors import Tensors
from fedcl.data import Split
from fedcl.evaluation.confusion import count_confusion
from fedcl.evaluation.scoring import ScoringJob, score_rows
from fedcl.methods.method import predictor
from fedcl.training.threads import cohorts, map_in_threads

EvalAssignment = tuple[EvalRequest, ClientState]

GLOBAL_CLIENTS_AT_ONCE = 4096
"""How many clients' rows are gathered for one pass of the global model."""


@dataclass(frozen=True)
class FinalModels:
    """What a client leaves in the run folder."""

    model: Tensors
    """Its latest model, under `state_dict` names, with what its method needs to predict."""
    tasks: dict[int, Tensors]
    """By position, the model of each task that has tensors of its own."""
    tables: dict[str, list[dict[str, Any]]]


class Evaluator:
    def __init__(self, worker: Worker, split: Split) -> None:
        self.worker, self.context, self.split = worker, worker.context, split
        self._per_task = any(method.overrides("task_weights") for method in worker.methods)
        self._predict = predictor(worker.methods)

    def score(self, assignments: Sequence[EvalAssignment]) -> EvalResults:
        """Each exam's scores, and the tallies that the exams ask for."""
        personal = self.context.layout.model.personal_constants or any(
            request.models != ("global",) for request, _ in assignments
        )
        groups = cohorts(
            assignments,
            self.worker.width if personal else GLOBAL_CLIENTS_AT_ONCE,
            self.worker.threads,
        )
        return EvalResults.join(map_in_threads(self._score, groups, self.worker.threads))

    @torch.no_grad()
    def own_models(self, client: int, state: ClientState, begun: int) -> FinalModels:
        """The client's models as they are scored once it has begun so many tasks."""
        client_round = self._as_scored(client, state, begun)

        def saved(weights: Tensors) -> Tensors:
            added = {n: t for n, t in weights.items() if n not in self.context.layout.canonical}
            return self.context.layout.state_dict(weights, client) | (
                added if self._predict else {}
            )

        latest = client_round.latest()
        own = {p: client_round.task_weights(p) for p in range(client_round.position + 1)}
        tasks = {p: saved(latest | changes) for p, changes in own.items() if changes}
        return FinalModels(saved(latest), tasks, client_round.tables())

    def _as_scored(self, client: int, state: ClientState, begun: int) -> ClientRound:
        client_round = ClientRound(self.context, self.worker.methods, client, state)
        if self._per_task:  # a task that it was away for is scored as it would start
            client_round.advance(begun - 1)
        return client_round

    def _score(self, assignments: Sequence[EvalAssignment]) -> EvalResults:
        whole: dict[tuple[int, int], Tensors] = {}
        asked = [list(self._questions(request, state, whole)) for request, state in assignments]
        questions = [q for own in asked for _, _, q in own if len(q.rows)]
        tallied = any(request.tallied for request, _ in assignments)
        found, answers = score_rows(
            self.context, questions, self.worker.width, keep_answers=tallied
        )
        means = iter(found)
        scores = [
            [
                TaskScore(p, model, next(means) if len(q.rows) else None, len(q.rows))
                for p, model, q in own
            ]
            for own in asked
        ]
        if not tallied:
            return EvalResults(scores, [])
        counted_for = [
            model if position < request.tallied else None
            for (request, _), own in zip(assignments, asked, strict=True)
            for position, model, q in own
            if len(q.rows)
        ]
        tallies = []
        for model in filter(None, dict.fromkeys(counted_for)):
            pairs = zip(questions, counted_for, strict=True)
            clients = [q.client if counted == model else None for q, counted in pairs]
            outputs = self.context.catalog.outputs
            tallies.append(
                count_confusion(model, answers, clients, outputs, self._is_told_task(model))
            )
        return EvalResults(scores, tallies)

    def _is_told_task(self, model: ScoredModel) -> bool:
        chosen = model == "local" and any(m.needs_task_labels for m in self.worker.methods)
        return chosen or self.context.catalog.setting == "task"

    def _questions(
        self, request: EvalRequest, state: ClientState, whole: dict[tuple[int, int], Tensors]
    ) -> Iterator[tuple[int, ScoredModel, ScoringJob]]:
        context, client = self.context, request.client
        for model in request.models:
            client_round = None
            if model == "global":
                initial = context.layout.initial(client)
                key = id(initial), id(request.weights)
                if key not in whole:
                    whole[key] = initial | request.weights
                latest = whole[key]
            else:
                client_round = self._as_scored(client, state, request.begun)
                latest = client_round.latest()
            for position in range(request.upto):
                own = (
                    client_round.task_weights(position) if client_round and model == "local" else {}
                )
                if own is None:
                    continue
                known = range(max(request.begun, position + 1))
                closed = context.closed(client, known, request.met if model == "global" else ())
                rows = context.rows(client, [position], self.split)
                predict = self._predict if client_round and client_round.position >= 0 else None
                weights = latest | own if own else latest
                yield position, model, ScoringJob(weights, rows, closed, predict, client, known)
