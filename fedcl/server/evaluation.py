"""Who is scored after a round, and the rows of `evaluations.csv` that come of it."""

from typing import Any, NamedTuple

import numpy as np

from fedcl.client.messages import Exam
from fedcl.results import mean_score
from fedcl.results.summary import Classified
from fedcl.server.plan import Plan
from fedcl.server.runtime import Runtime
from fedcl.server.standing import Standing
from fedcl.server.tallies import add_up


class Evaluated(NamedTuple):
    """What comes of scoring the clients after a round."""

    rows: list[tuple[Any, ...]]
    score: float | None
    """The round's score, if every client was due and answered."""
    classified: dict[str, Classified]
    """By scored model, after a classifier's last round."""


def evaluate(plan: Plan, standing: Standing, runtime: Runtime, last: bool) -> Evaluated:
    """Score the clients that are due. After the `last` round, all of them are."""
    evaluation, timeline, register = plan.scenario.evaluation, plan.timeline, standing.register
    every, untrained = evaluation.every, standing.round == 0
    stage, begun = timeline.finished(register.clock), timeline.begun(register.clock)
    boundary = (stage > register.stage) | untrained
    register.stage = stage
    regular = every == "round" or (isinstance(every, int) and standing.round % every == 0)
    due = np.full(plan.clients, last or regular) | (boundary & (every != "end"))
    if not due.any():
        return Evaluated([], None, {})

    # At a boundary the next task is scored too, and the untrained model is scored on all.
    ahead = timeline.tasks if untrained else np.minimum(stage + 1, timeline.tasks)
    upto = np.where(boundary, ahead, begun)
    weights, met = (standing.weights if "global" in plan.models else {}), tuple(standing.met)
    # The confusion covers the tasks that `final` does, and so not the one that is scored ahead.
    classifies = last and plan.layout.model.objective.score == "accuracy"
    tallied = np.where(boundary, stage, begun) * classifies
    exams = [
        Exam(c, int(begun[c]), int(upto[c]), plan.models, weights, met, int(tallied[c]))
        for c in np.flatnonzero(due & (upto > 0)).tolist()
    ]
    grades, rows, headline = runtime.examine(exams), [], []
    counted: dict[str, set[int]] = {model: set() for model in plan.models}
    for exam, scores in zip(exams, grades.scores, strict=True):
        client = exam.client
        who = standing.round, plan.roster.names[client], int(stage[client]), int(boundary[client])
        for score in scores:
            task = plan.catalog.tasks[plan.roster.orders[client][score.position]].name
            what = score.position + 1, task, score.model, evaluation.split
            rows.append((*who, *what, score.score, score.examples))
            if score.model == plan.models[0] and score.position < exam.begun:
                headline.append((client, score.score))
            if score.position < exam.tallied and score.examples:
                counted[score.model].add(client)
    classified = {
        model: add_up([t for t in grades.tallies if t.model == model], len(clients), plan.catalog)
        for model, clients in counted.items()
        if clients
    }
    everyone = due.all() and all(grades.scores)
    return Evaluated(rows, mean_score(headline) if everyone else None, classified)
