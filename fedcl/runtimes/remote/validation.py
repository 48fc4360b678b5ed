"""Checks a site's answer to an exam, before any of it reaches the run's tables."""

import math

from fedcl.client.messages import ConfusionCounts, EvalRequest, EvalResults, TaskScore
from fedcl.runtimes.remote.protocol import Packet, ScoreReply
from fedcl.scenario.resolved import ResolvedScenario


def read_scores(resolved: ResolvedScenario, request: EvalRequest, packet: Packet) -> EvalResults:
    """The scores and tallies in a letter. Raises ValueError if they cannot answer this exam."""
    if not isinstance(packet.header, ScoreReply):
        raise ValueError("it does not answer an exam")
    scores, tallies = list(packet.header.scores), list(packet.header.tallies)
    unanswered = {(position, model) for position in range(request.upto) for model in request.models}
    fraction = resolved.layout.model.objective.score == "accuracy"
    for found in scores:
        if (found.position, found.model) not in unanswered:
            raise ValueError("it has a score that was not asked for")
        unanswered.remove((found.position, found.model))
        if not 0 <= found.examples < 1 << 48 or (found.score is None) != (not found.examples):
            raise ValueError("it has a score that does not fit its number of examples")
        if fraction and not 0 <= (found.score or 0) <= 1:
            raise ValueError(f"it has an accuracy of {found.score}")
    counted = [found for found in scores if found.position < request.tallied and found.examples]
    if sorted(tally.model for tally in tallies) != sorted({found.model for found in counted}):
        raise ValueError("it does not have one confusion matrix for each model that needs one")
    for tally in tallies:
        _check(tally, [found for found in counted if found.model == tally.model], resolved)
    return EvalResults([scores], tallies)


def _check(tally: ConfusionCounts, scores: list[TaskScore], resolved: ResolvedScenario) -> None:
    outputs, cells = resolved.catalog.outputs, tally.confusion
    if not all(0 <= y < outputs and -1 <= said < outputs and n > 0 for y, said, n in cells):
        raise ValueError("its confusion matrix has an unknown label, or a count below 1")
    right = math.fsum((found.score or 0) * found.examples for found in scores)
    if (
        sum(rows for _, _, rows in cells) != sum(found.examples for found in scores)
        or abs(sum(rows for label, said, rows in cells if label == said) - right) > 0.5
    ):
        raise ValueError("its confusion matrix does not fit its scores")
    parts = [tally.own_baselines, *(share for _, share in tally.shares)]
    known = {label for label, _ in tally.shares} <= {label for label, _, _ in cells}
    if not (known and all(part >= 0 for part in parts) and sum(parts) <= 1 + 1e-6):
        raise ValueError("its labels' shares are impossible")
