"""Classification: one logit for each class, trained by cross-entropy and scored by accuracy."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.data.record import TargetKind
from fedcl.metrics.names import Metric
from fedcl.objectives.base import FisherLabels, Objective, Table
from fedcl.objectives.confusion import CONFUSION_METRICS, ConfusionTally
from fedcl.objectives.outputs import check_logits, checked_outputs, unmet_mask
from fedcl.objectives.ranking import RANKING_METRICS, logit_histograms, ranking_figures


def cross_entropies(outputs: Tensor, y: Tensor) -> Tensor:
    """Each row's cross-entropy. Under `vmap`, torch's own runs in Python and imports sympy."""
    if torch._C._are_functorch_transforms_active():
        return -outputs.log_softmax(1).gather(1, y[:, None])[:, 0]
    return functional.cross_entropy(outputs, y, reduction="none")


class Classification(Objective):
    """A row's target is the number of the output that stands for its label."""

    score: ClassVar[str] = "accuracy"
    takes: ClassVar[tuple[TargetKind, ...]] = ()
    has_task_heads: ClassVar[bool] = True

    @property
    def labels(self) -> tuple[str, ...]:
        return self.catalog.output_names

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.catalog.outputs,)

    @property
    def target_bytes(self) -> int:
        return 8

    @property
    def tally(self) -> ConfusionTally | None:
        # The confusion matrix is checked against the accuracy, and its baseline is one.
        return ConfusionTally() if self.score == "accuracy" else None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        counted = CONFUSION_METRICS if self.tally else ()
        return (*counted, *(() if self.pools else RANKING_METRICS), "trace_overlap")

    def check_data(self, model: str) -> None:
        super().check_data(model)
        if self.catalog.outputs == 0:
            raise InputError(
                f"this data has no labels for '{model}' to learn. Use 'made' or 'vae'.", "model"
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropies(outputs, y)

    def scores(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return self.losses(outputs, x, y) if self.pools else self.predictions(outputs) == y

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """For each class against the rest, the histograms of its log odds."""
        log_p = outputs.double().log_softmax(1)
        log_odds = log_p - (-log_p.expm1()).log()
        is_label = y[:, None] == torch.arange(outputs.shape[1], device=y.device)
        # A class that is closed for a row of another class does not compete for that row.
        return logit_histograms(log_odds, is_label, counted=is_label | ~outputs.isneginf())

    def figures_of(self, statistics: Tensor) -> dict[Metric, float | None]:
        if self.pools:
            return {}
        if len(statistics) == 2:  # Of two classes, the rarer is the one to be found.
            positives = statistics[:, 1].sum(1)
            statistics = statistics[[int(positives[1] <= positives[0])]]
        return ranking_figures(statistics)

    def blind_loss(self, targets: np.ndarray) -> float:
        return math.log(self.catalog.outputs)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        return divergence(student, teacher, among, temperature)

    def divergence_over_all(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        return divergence_over_all(student, teacher, among, temperature)

    def imitation_loss(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float | None
    ) -> Tensor:
        t = 1 if temperature is None else temperature
        log_q = _log_softmax_among(student / t, among)
        if temperature is None:
            return -log_q.gather(-1, teacher.argmax(-1, keepdim=True)).mean()
        return -(t**2) * ((teacher / t).softmax(-1) * log_q).sum(-1).mean()

    def in_user_units(self, outputs: Tensor) -> Tensor:
        return outputs

    def predicted_values(self, returned: Tensor, x: Tensor) -> Tensor:
        return returned.softmax(1)

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        return [labels[at] for at in values.nan_to_num().argmax(1).tolist()]

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        header = ["prediction", "probability"]
        if probabilities:
            header += [f"probability of {label}" for label in names]

        def cells(best: int, row: np.ndarray) -> list[str]:
            shown = [row[best], *row] if probabilities else [row[best]]
            return [names[best], *(f"{p:.6f}" for p in shown)]

        return header, (
            cells(best, row)
            for block in blocks
            for best, row in zip(block.argmax(1).tolist(), block, strict=True)
        )

    def require_classes(self, refusal: str, key: str = "") -> None:
        return None

    def class_mask(self, tasks: Iterable[int]) -> Tensor | None:
        return unmet_mask(self.catalog, tasks)

    def checked(self, outputs: object, rows: int, training: bool) -> Tensor:
        return checked_outputs(outputs, (rows, *self.output_shape), training, "logits")

    def check_range(self, outputs: Tensor, training: bool) -> None:
        if outputs.shape[1] > 1:
            check_logits(outputs, training)

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        if labels == "true":
            yield self.losses(outputs, x, y)
            return
        p = outputs.detach().softmax(1)
        if labels == "predicted":
            yield self.losses(outputs, x, p.argmax(1))
        elif labels == "sampled":
            below = p.cumsum(1)
            yield self.losses(outputs, x, (below > noise[:, None] * below[:, -1:]).int().argmax(1))
        else:
            for label in p.any(0).nonzero().flatten().tolist():
                # Where this class is closed for a row, any open one stands in, with a weight of 0.
                target = torch.where(p[:, label] > 0, label, p.argmax(1))
                yield self.losses(outputs, x, target) * p[:, label].sqrt()


def divergence(student: Tensor, teacher: Tensor, among: Tensor, temperature: float) -> Tensor:
    """Each row's KL(teacher || student), of softened logits over those `among`, with no T^2."""
    log_p = _log_softmax_among(teacher / temperature, among)
    log_q = _log_softmax_among(student / temperature, among)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def divergence_over_all(
    student: Tensor, teacher: Tensor, among: Tensor, temperature: float
) -> Tensor:
    """As `divergence`, with a target of 0 for the student's outputs that are not `among` them."""
    within = divergence(student, teacher, among, temperature)
    # The KL then grows by -log P(a class among these).
    soft = student / temperature
    return within + soft.logsumexp(-1) - soft.masked_fill(~among, -torch.inf).logsumexp(-1)


def _log_softmax_among(logits: Tensor, among: Tensor) -> Tensor:
    """Log probabilities over the outputs `among`, with 0 for the others."""
    return logits.masked_fill(~among, -torch.inf).log_softmax(-1).masked_fill(~among, 0)
