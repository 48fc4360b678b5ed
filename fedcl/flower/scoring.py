"""Gives a round's scores as Flower's metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from flwr.app import MetricRecord

from fedcl.core.randomness import generator
from fedcl.data.examples import Mask
from fedcl.flower.options import NodeSampling
from fedcl.metrics.continual import forgetting, mean, mean_score
from fedcl.metrics.names import is_loss
from fedcl.scenario.resolved import ResolvedScenario


def sample_to_score(
    resolved: ResolvedScenario, round: int, present: set[int], sampling: NodeSampling
) -> Mask:
    """Those of the `present` clients that are scored after this round."""
    count = max(int(sampling.fraction_evaluate * len(present)), sampling.min_evaluate_nodes)
    order = generator(resolved.seed, "evaluated nodes", round).permutation(sorted(present))
    chosen = np.zeros(resolved.clients, bool)
    chosen[order[: count if sampling.fraction_evaluate else 0].astype(np.int64)] = True
    return chosen


class ScoreHistory:
    """Remembers each client's scores at the end of each task, from which forgetting follows."""

    def __init__(self) -> None:
        self._scores: defaultdict[str, dict[int, list[float | None]]] = defaultdict(dict)
        """By client and position, the client's latest scores while it was on that task."""

    def enter(self, rows: Iterable[Sequence[Any]]) -> dict[str, int]:
        """Take in rows of `evaluations.csv`. Returns how many tasks each of their clients began."""
        begun = {}
        for _, client, stage, boundary, position, _, _, _, score, _ in rows:
            tasks = stage if boundary else stage + 1
            if position <= tasks:
                begun[str(client)] = tasks
                self._scores[str(client)].setdefault(tasks - 1, [None] * tasks)[position - 1] = (
                    score
                )
        return begun

    def metrics(self, score_name: str, rows: Iterable[Sequence[Any]]) -> MetricRecord:
        """The mean score on the tasks so far and the mean forgetting, after a round's `rows`."""
        scores = []
        forgotten = []
        for client, tasks in self.enter(rows).items():
            history = self._scores[client]
            scores += [(client, score) for score in history[tasks - 1]]
            matrix = [history.get(position, []) for position in range(tasks)]
            forgotten.append(forgetting(matrix, lower_is_better=is_loss(score_name)))
        metrics = MetricRecord()
        if (score := mean_score(scores)) is not None:
            metrics[score_name] = score
            if (lost := mean(forgotten)) is not None or len(scores) == len(forgotten):
                metrics["forgetting"] = lost or 0.0  # Nothing can be forgotten in the first task.
        return metrics
