"""A private site's scores. Each task has one noisy release, and the exact score stays here."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from fedcl.client.messages import EvalRequest, TaskScore
from fedcl.client.state import ClientState
from fedcl.core import archive
from fedcl.core.formatting import count
from fedcl.evaluation.evaluator import Evaluator
from fedcl.evaluation.scoring import ScoringJob, scores_by_row
from fedcl.privacy.scores import noisy_score
from fedcl.sites.client.budget import SiteBudget
from fedcl.training.context import TrainingContext


def private_scores(
    evaluator: Evaluator,
    budget: SiteBudget,
    request: EvalRequest,
    state: ClientState,
    note: Callable[[str], None],
) -> Iterator[TaskScore]:
    """Those of the requested scores that are paid for, or that the budget has room for."""
    context = evaluator.context
    resolved = context.resolved
    assert resolved.privacy is not None
    jobs = evaluator.headline_jobs(request, state)
    models = {id(job.weights): job.weights for job in jobs.values()}  # Tasks mostly share one.
    digests = {key: archive.digest(weights) for key, weights in models.items()}
    for position, job in jobs.items():
        task = resolved.privacy.task(request.client, position)
        draw = partial(_released, context, job, task, note)
        if found := budget.score(resolved.privacy, task, digests[id(job.weights)], draw):
            yield TaskScore(position, resolved.models[0], *found)


def _released(
    context: TrainingContext, job: ScoringJob, task: str, note: Callable[[str], None]
) -> tuple[float | None, int]:
    mechanism = context.resolved.privacy
    assert mechanism is not None
    objective = context.objective
    with context.training.switches(context.layout.device):
        scores = scores_by_row(context, job)
    if len(scores):
        exact = f"{objective.score} is {objective.mean_score(float(scores.mean())):.4g}"
        rows = count(len(scores), "row")
        note(f"On task {task} the exact {exact}, over {rows}. That stays here.")
    units = np.arange(len(scores))
    if context.admissions:
        groups = context.groups_of(job.rows)
        is_admitted = context.admissions.to_score(task, groups)
        scores = scores[is_admitted]
        units = groups[is_admitted]
    return noisy_score(mechanism, context.catalog, scores, units)
