"""Turns exams into scores, and clients' states into their final models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedcl.client.cohort.lanes import cohorts, side_by_side
from fedcl.client.messages import Exam, Grades, Score, Scored
from fedcl.client.method import predictor
from fedcl.client.participant import ClientState, Participant
from fedcl.client.scoring import Question, grade
from fedcl.client.tallying import tally
from fedcl.client.worker import Worker
from fedcl.core.tensors import Tensors
from fedcl.data import Split

Sitting = tuple[Exam, ClientState]

GLOBAL_EXAMS = 4096
"""How many clients' rows are gathered for one pass of the global model."""


@dataclass(frozen=True)
class Legacy:
    """What a client leaves in the run folder."""

    model: Tensors
    """Its latest model, under `state_dict` names, with what its method needs to predict."""
    tasks: dict[int, Tensors]
    """By position, the model of each task that has tensors of its own."""
    tables: dict[str, list[dict[str, Any]]]


class Examiner:
    def __init__(self, worker: Worker, split: Split) -> None:
        self.worker, self.site, self.split = worker, worker.site, split
        self._per_task = any(method.overrides("task_weights") for method in worker.methods)
        self._predict = predictor(worker.methods)

    def score(self, sittings: Sequence[Sitting]) -> Grades:
        """Each exam's scores, and the tallies that the exams ask for."""
        personal = self.site.layout.model.personal_constants or any(
            exam.models != ("global",) for exam, _ in sittings
        )
        groups = cohorts(
            sittings, self.worker.width if personal else GLOBAL_EXAMS, self.worker.lanes
        )
        return Grades.join(side_by_side(self._score, groups, self.worker.lanes))

    @torch.no_grad()
    def legacy(self, client: int, state: ClientState, begun: int) -> Legacy:
        """The client's models as they are scored once it has begun so many tasks."""
        participant = self._as_scored(client, state, begun)

        def saved(weights: Tensors) -> Tensors:
            added = {n: t for n, t in weights.items() if n not in self.site.layout.canonical}
            return self.site.layout.state_dict(weights, client) | (added if self._predict else {})

        latest = participant.latest()
        own = {p: participant.task_weights(p) for p in range(participant.position + 1)}
        tasks = {p: saved(latest | changes) for p, changes in own.items() if changes}
        return Legacy(saved(latest), tasks, participant.tables())

    def _as_scored(self, client: int, state: ClientState, begun: int) -> Participant:
        participant = Participant(self.site, self.worker.methods, client, state)
        if self._per_task:  # a task that it was away for is scored as it would start
            participant.advance(begun - 1)
        return participant

    def _score(self, sittings: Sequence[Sitting]) -> Grades:
        whole: dict[tuple[int, int], Tensors] = {}
        asked = [list(self._questions(exam, state, whole)) for exam, state in sittings]
        questions = [q for own in asked for _, _, q in own if len(q.rows)]
        tallied = any(exam.tallied for exam, _ in sittings)
        found, answers = grade(self.site, questions, self.worker.width, keep_answers=tallied)
        means = iter(found)
        scores = [
            [
                Score(p, model, next(means) if len(q.rows) else None, len(q.rows))
                for p, model, q in own
            ]
            for own in asked
        ]
        if not tallied:
            return Grades(scores, [])
        counted_for = [
            model if position < exam.tallied else None
            for (exam, _), own in zip(sittings, asked, strict=True)
            for position, model, q in own
            if len(q.rows)
        ]
        tallies = []
        for model in filter(None, dict.fromkeys(counted_for)):
            pairs = zip(questions, counted_for, strict=True)
            clients = [q.client if counted == model else None for q, counted in pairs]
            outputs = self.site.catalog.outputs
            tallies.append(tally(model, answers, clients, outputs, self._is_told_task(model)))
        return Grades(scores, tallies)

    def _is_told_task(self, model: Scored) -> bool:
        chosen = model == "local" and any(m.needs_task_labels for m in self.worker.methods)
        return chosen or self.site.catalog.setting == "task"

    def _questions(
        self, exam: Exam, state: ClientState, whole: dict[tuple[int, int], Tensors]
    ) -> Iterator[tuple[int, Scored, Question]]:
        site, client = self.site, exam.client
        for model in exam.models:
            participant = None
            if model == "global":
                initial = site.layout.initial(client)
                key = id(initial), id(exam.weights)
                if key not in whole:
                    whole[key] = initial | exam.weights
                latest = whole[key]
            else:
                participant = self._as_scored(client, state, exam.begun)
                latest = participant.latest()
            for position in range(exam.upto):
                own = participant.task_weights(position) if participant and model == "local" else {}
                if own is None:
                    continue
                known = range(max(exam.begun, position + 1))
                closed = site.closed(client, known, exam.met if model == "global" else ())
                rows = site.rows(client, [position], self.split)
                predict = self._predict if participant and participant.position >= 0 else None
                weights = latest | own if own else latest
                yield position, model, Question(weights, rows, closed, predict, client, known)
