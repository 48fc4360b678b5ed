"""Checks sites' replies before the run uses them. Each function raises ValueError on a bad one."""

import math
from dataclasses import replace

from fedcl.client.messages import (
    ConfusionCounts,
    ErrorSums,
    EvalRequest,
    EvalResults,
    Reply,
    TaskScore,
)
from fedcl.metrics.names import SCORES
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.protocol import Packet, ScoreReply, TrainReply


def read_reply(resolved: ResolvedScenario, rows: float, packet: Packet) -> Reply:
    """The reply to a training job, with its upload, of a site that has joined with so many rows."""
    reply = packet.expect(TrainReply).reply
    if reply.examples > rows:
        raise ValueError(f"it claims {reply.examples} examples, and joined with {rows}")
    return replace(reply, payload=packet.payload(resolved.layout.device))


def read_scores(resolved: ResolvedScenario, request: EvalRequest, packet: Packet) -> EvalResults:
    """A site's scores and confusion counts, which must fit `request` and each other."""
    reply = packet.expect(ScoreReply)
    scores, all_counts = list(reply.scores), list(reply.counts)
    unanswered = {(position, model) for position in range(request.upto) for model in request.models}
    fraction = SCORES[resolved.score].is_fraction
    for found in scores:
        if (found.position, found.model) not in unanswered:
            raise ValueError("it has a score that was not asked for")
        unanswered.remove((found.position, found.model))
        if not 0 <= found.examples < 1 << 48 or (found.score is None) != (not found.examples):
            raise ValueError("it has a score that does not fit its number of examples")
        if fraction and not 0 <= (found.score or 0) <= 1:
            raise ValueError(f"it has an accuracy of {found.score}")
    counted = [found for found in scores if found.position < request.counted and found.examples]
    if sorted(counts.model for counts in all_counts) != sorted({found.model for found in counted}):
        raise ValueError("it does not have one confusion matrix for each model that needs one")
    for counts in all_counts:
        own = [found for found in counted if found.model == counts.model]
        if isinstance(counts, ErrorSums) != ("targets" in resolved.catalog.record):
            raise ValueError("its final counts are not those of this objective")
        if isinstance(counts, ErrorSums):
            _check_errors(counts, own, resolved)
        else:
            _check(counts, own, resolved)
    return EvalResults([scores], all_counts)


def _check_errors(sums: ErrorSums, scores: list[TaskScore], resolved: ResolvedScenario) -> None:
    parts, targets = (
        (sums.absolute, sums.squared, sums.total, sums.squares),
        resolved.catalog.record["targets"],
    )
    if sums.rows != sum(found.examples for found in scores):
        raise ValueError("its sums of errors do not fit its scores")
    if any(len(part) != len(targets["names"]) for part in parts):
        raise ValueError("it does not have a sum of errors for each target")
    if (
        min(*sums.absolute, *sums.squared, sums.baseline) < 0
        or max(map(abs, sum(parts, ()))) > 1e150
    ):
        raise ValueError("its sums of errors are impossible")


def _check(counts: ConfusionCounts, scores: list[TaskScore], resolved: ResolvedScenario) -> None:
    outputs, cells = resolved.catalog.outputs, counts.confusion
    if not all(0 <= y < outputs and -1 <= said < outputs and n > 0 for y, said, n in cells):
        raise ValueError("its confusion matrix has an unknown label, or a count below 1")
    right = math.fsum((found.score or 0) * found.examples for found in scores)
    if (
        sum(rows for _, _, rows in cells) != sum(found.examples for found in scores)
        or abs(sum(rows for label, said, rows in cells if label == said) - right) > 0.5
    ):
        raise ValueError("its confusion matrix does not fit its scores")
    parts = [counts.own_baselines, *(share for _, share in counts.shares)]
    known = {label for label, _ in counts.shares} <= {label for label, _, _ in cells}
    if not (known and all(part >= 0 for part in parts) and sum(parts) <= 1 + 1e-6):
        raise ValueError("its labels' shares are impossible")
