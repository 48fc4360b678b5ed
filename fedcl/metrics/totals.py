"""The records of what a final model's answers show beyond its score."""

from dataclasses import dataclass
from typing import NotRequired, TypedDict

from fedcl.metrics.names import Metric

ConfusionRows = list[tuple[str, str | None, int]]
"""The rows of `confusion.csv`: the label, the prediction, and how many rows have both."""
TargetMetrics = dict[str, dict[str, float | None]]
"""By the name of a target, its own metrics."""


class FinalTotals(TypedDict):
    """One model's final counts, added up over the clients. An objective may add keys."""

    confusion: ConfusionRows
    """Empty if the model predicts no labels."""
    baseline: float | None
    pooled: NotRequired[dict[Metric, float | None]]
    """The metrics that follow from the objective's statistics."""


@dataclass(frozen=True)
class FinalFigures:
    """What an objective adds to the summary and the tables for one model."""

    metrics: dict[Metric, float | None]
    confusion: ConfusionRows | None = None
    targets: TargetMetrics | None = None
