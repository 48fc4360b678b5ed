"""Counts a classifier's predictions on the clients, and adds those counts up on the server."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedcl.data import Catalog, Indices
from fedcl.metrics.classification import balanced_accuracy, macro_f1
from fedcl.metrics.names import Metric, ScoredModel
from fedcl.metrics.totals import FinalFigures, FinalTotals
from fedcl.objectives.tally import Predicted, Tally

CONFUSION_METRICS: tuple[Metric, ...] = ("balanced_accuracy", "macro_f1", "baseline")
_BYTES_OF_A_CELL = 20


@dataclass(frozen=True)
class ConfusionCounts:
    """A classifier's predictions, summed over some clients and their tasks.

    Labels are the numbers of model outputs. The counts of different clients add up.
    """

    model: ScoredModel
    confusion: tuple[tuple[int, int, int], ...]
    """Each (label, predicted, rows), where a prediction of -1 is no answer."""
    shares: tuple[tuple[int, float], ...]
    """For the global model: each label, and the sum of the `final` scores that the clients would
    get by always predicting it."""
    own_baselines: float
    """For clients' own models: the sum of the `final` scores that the clients would get by always
    predicting their own majority class."""


class ConfusionTally(Tally[ConfusionCounts, FinalTotals]):
    """The confusion matrix, and the baseline that always answers the majority class."""

    counts = ConfusionCounts

    def count(
        self,
        model: ScoredModel,
        answers: Predicted,
        owners: Indices,
        catalog: Catalog,
        task_known: bool = False,
    ) -> ConfusionCounts:
        outputs = catalog.outputs
        job, label, predicted = answers[:, owners[answers[0]] >= 0]
        client = owners[job]
        # Shifted by one, because -1 stands for no answer.
        cells, counts = np.unique(label * (outputs + 1) + predicted + 1, return_counts=True)
        labels, shifted = np.divmod(cells, outputs + 1)
        confusion = tuple(
            zip(labels.tolist(), (shifted - 1).tolist(), counts.tolist(), strict=True)
        )

        # As in `final`, a client's tasks weigh the same, and so do the rows within a task.
        tasks = np.bincount(owners[np.unique(job)])
        weight = 1 / (np.bincount(job)[job] * tasks[client])
        if model == "global":
            keys, sums = _sums(label, weight)
            shares = tuple(zip(keys.tolist(), sums.tolist(), strict=True))
            return ConfusionCounts(
                model=model, confusion=confusion, shares=shares, own_baselines=0.0
            )
        keys, sums = _sums((job if task_known else client) * outputs + label, weight)
        starts = np.unique(keys // outputs, return_index=True)[1]
        baselines = float(np.maximum.reduceat(sums, starts).sum())
        return ConfusionCounts(model=model, confusion=confusion, shares=(), own_baselines=baselines)

    def extra_bytes(self, catalog: Catalog) -> int:
        return _BYTES_OF_A_CELL * catalog.outputs**2

    def check(
        self, counts: ConfusionCounts, scores: Sequence[tuple[float, int]], catalog: Catalog
    ) -> None:
        outputs = catalog.outputs
        cells = counts.confusion
        if not all(0 <= y < outputs and -1 <= said < outputs and n > 0 for y, said, n in cells):
            raise ValueError("its confusion matrix has an unknown label, or a count below 1")
        counted = sum(rows for _, _, rows in cells)
        counted_right = sum(rows for label, said, rows in cells if label == said)
        scored = sum(rows for _, rows in scores)
        scored_right = math.fsum(score * rows for score, rows in scores)
        if counted != scored or abs(counted_right - scored_right) > 0.5:
            raise ValueError("its confusion matrix does not fit its scores")
        parts = [counts.own_baselines, *(share for _, share in counts.shares)]
        known = {label for label, _ in counts.shares} <= {label for label, _, _ in cells}
        if not (known and all(part >= 0 for part in parts) and sum(parts) <= 1 + 1e-6):
            raise ValueError("its labels' shares are impossible")

    def add_up(
        self, parts: Sequence[ConfusionCounts], clients: int, catalog: Catalog
    ) -> FinalTotals:
        cells: Counter[tuple[int, int]] = Counter()
        shares: defaultdict[int, float] = defaultdict(float)
        for part in parts:
            for label, predicted, rows in part.confusion:
                cells[label, predicted] += rows
            for label, share in part.shares:
                shares[label] += share

        # In the `task` setting a label has an output in each of its tasks, and they are one class.
        names = catalog.output_names
        named: Counter[tuple[str, str | None]] = Counter()
        for (label, predicted), rows in sorted(cells.items()):
            named[names[label], names[predicted] if predicted >= 0 else None] += rows

        # The global model's baseline gives one answer to all rows, or one in each task it is told.
        by_task = catalog.setting == "task"
        choices = [task.outputs for task in catalog.tasks] if by_task else [tuple(shares)]
        best = [max((shares[label] for label in labels), default=0.0) for labels in choices]
        baseline = math.fsum([*best, *(part.own_baselines for part in parts)]) / clients
        return {
            "confusion": [(label, predicted, rows) for (label, predicted), rows in named.items()],
            # Rounded, because the last bits depend on which clients were counted together.
            "baseline": round(baseline, 12),
        }

    def figures(self, totals: FinalTotals) -> FinalFigures:
        confusion = totals["confusion"]
        metrics: dict[Metric, float | None] = {
            "balanced_accuracy": balanced_accuracy(confusion),
            "macro_f1": macro_f1(confusion),
            "baseline": totals["baseline"],
        }
        return FinalFigures(metrics, confusion=confusion)


def _sums(keys: Indices, weights: np.ndarray) -> tuple[Indices, np.ndarray]:
    """The distinct keys in order, and the total weight of each."""
    distinct, place = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(place, weights)
