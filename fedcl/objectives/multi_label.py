"""Several labels for each row: a logit for each, with binary cross-entropy and AUROC."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional

from fedcl.data.record import TargetKind
from fedcl.metrics.names import Metric
from fedcl.objectives.base import FisherLabels, Objective, Table
from fedcl.objectives.outputs import check_logits
from fedcl.objectives.ranking import RANKING_METRICS, logit_histograms, ranking_figures


class MultiLabel(Objective):
    """A row's target is a 0 or a 1 for each label. The score is the labels' mean AUROC."""

    score: ClassVar[str] = "auroc"
    takes: ClassVar[tuple[TargetKind, ...]] = ("labels",)
    has_task_heads: ClassVar[bool] = True

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (*RANKING_METRICS, "baseline")

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return _cross_entropies(self.open_outputs(outputs), y).sum(-1)

    def blind_loss(self, targets: np.ndarray) -> float:
        return len(self.targets) * math.log(2)

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        logits = self.open_outputs(outputs)
        if labels == "true":
            yield self.losses(outputs, x, y)
        elif labels == "predicted":
            yield self.losses(outputs, x, (logits > 0).to(y.dtype))
        else:  # A Bernoulli's Fisher is p (1 - p) times the squared gradient of its logit.
            p = logits.detach().sigmoid()
            yield from (logits * (p * (1 - p)).sqrt()).unbind(1)

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return logit_histograms(self.open_outputs(outputs), y > 0.5)

    def score_of(self, statistics: Tensor) -> float | None:
        return ranking_figures(statistics)["auroc"]

    def figures_of(self, statistics: Tensor) -> dict[Metric, float | None]:
        return ranking_figures(statistics) | {"baseline": 0.5}

    def in_user_units(self, outputs: Tensor) -> Tensor:
        """The probability of each label."""
        return self.open_outputs(outputs).sigmoid()

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        """The labels that are more likely than not."""
        names = np.array(self.targets, object)
        return [names[row].tolist() for row in (values > 0.5).numpy()]

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        rows = ([f"{p:.6f}" for p in row] for block in blocks for row in block)
        return [f"probability of {name}" for name in names], rows

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        student = student.masked_fill(~among, 0) / temperature
        teacher = teacher.masked_fill(~among, 0) / temperature
        p = teacher.sigmoid()
        return (_cross_entropies(student, p) - _cross_entropies(teacher, p)).sum(-1)

    def check_range(self, outputs: Tensor, training: bool) -> None:
        check_logits(outputs, training, "sigmoid")


def _cross_entropies(logits: Tensor, p: Tensor) -> Tensor:
    return functional.softplus(logits) - p * logits
