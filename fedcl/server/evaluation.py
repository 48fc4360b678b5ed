"""Who is scored after a round, and the rows of `evaluations.csv` that come of it."""

from typing import Any

import numpy as np

from fedcl.client.messages import Exam
from fedcl.results import mean_score
from fedcl.server.plan import Plan
from fedcl.server.runtime import Runtime
from fedcl.server.standing import Standing


def evaluate(
    plan: Plan, standing: Standing, runtime: Runtime, last: bool
) -> tuple[list[tuple[Any, ...]], float | None]:
    """The rows, and the round's score if everyone was scored."""
    evaluation, timeline, register = plan.scenario.evaluation, plan.timeline, standing.register
    every, untrained = evaluation.every, standing.round == 0
    stage, begun = timeline.finished(register.clock), timeline.begun(register.clock)
    boundary = (stage > register.stage) | untrained
    register.stage = stage
    regular = every == "round" or (isinstance(every, int) and standing.round % every == 0)
    due = np.full(plan.clients, last or regular) | (boundary & (every != "end"))
    if not due.any():
        return [], None

    # At a boundary the next task is scored too, and the untrained model is scored on all.
    ahead = timeline.tasks if untrained else np.minimum(stage + 1, timeline.tasks)
    upto = np.where(boundary, ahead, begun)
    weights, met = (standing.weights if "global" in plan.models else {}), tuple(standing.met)
    exams = [
        Exam(client, int(begun[client]), int(upto[client]), plan.models, weights, met)
        for client in np.flatnonzero(due & (upto > 0)).tolist()
    ]
    rows, headline = [], []
    for exam, scores in zip(exams, runtime.examine(exams), strict=True):
        client = exam.client
        who = standing.round, plan.roster.names[client], int(stage[client]), int(boundary[client])
        for score in scores:
            task = plan.catalog.tasks[plan.roster.orders[client][score.position]].name
            what = score.position + 1, task, score.model, evaluation.split
            rows.append((*who, *what, score.score, score.examples))
            if score.model == plan.models[0] and score.position < exam.begun:
                headline.append((client, score.score))
    return rows, mean_score(headline) if due.all() else None
