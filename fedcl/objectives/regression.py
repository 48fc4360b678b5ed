"""Regression: the model gives standardised targets, and is scored by RMSE in the user's units."""

import math
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data.record import TargetKind
from fedcl.metrics.names import Metric
from fedcl.objectives.base import FisherLabels, Objective
from fedcl.objectives.errors import ERROR_METRICS, ErrorTally
from fedcl.objectives.tally import Predicted


class Regression(Objective):
    """A row's target is a vector. The loss is that of a Gaussian with variance 1 around it.

    In the `task` setting each task has an output for each target, and the others are masked.
    """

    score: ClassVar[str] = "rmse"
    takes: ClassVar[tuple[TargetKind, ...]] = ("numbers",)
    has_task_heads: ClassVar[bool] = True

    @property
    def tally(self) -> ErrorTally | None:
        return ErrorTally(self.record) if self.score == "rmse" else None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return ERROR_METRICS if self.tally else ()

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return (self.predictions(outputs) - y).square().sum(-1) / 2

    def scores(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        errors = (self.predictions(outputs) - y).double()
        return (errors * errors.new_tensor(self.record["std"])).square().mean(1)

    def blind_loss(self, targets: np.ndarray) -> float:
        return float(np.square(targets, dtype=np.float64).sum(1).mean()) / 2

    def mean_score(self, mean: float) -> float:
        return math.sqrt(mean) if self.score == "rmse" else mean

    def predictions(self, outputs: Tensor) -> Tensor:
        return self.open_outputs(outputs)

    def answers(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The targets, the predictions and the baseline's, all standardised and side by side."""
        y = y.double()
        return torch.cat([y, self.predictions(outputs).double(), self._naive(x, y)], 1)

    def first_target(self, answers: Predicted) -> np.ndarray:
        standardised = answers[[1, 1 + len(self.targets)]]
        pairs: np.ndarray = standardised * self.record["std"][0] + self.record["mean"][0]
        return pairs

    def check_range(self, outputs: Tensor, training: bool) -> None:
        finite = outputs[outputs.isfinite()]
        if len(finite) and finite.min() == 0 < finite.max():
            raise InputError(
                "the model's outputs are never negative, and its targets are standardised to a "
                "mean of 0. Remove its last activation.",
                "model",
            )

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        if labels == "true":
            yield self.losses(outputs, x, y)
        else:  # A Gaussian's Fisher is exactly the squared gradient of its mean.
            yield from self.predictions(outputs).unbind(1)

    def _naive(self, x: Tensor, y: Tensor) -> Tensor:
        """The targets' last values, in a forecast that has them all as inputs, or else the mean."""
        columns = self.catalog.record["columns"]
        if not (self.record["forecast"] and set(self.targets) <= set(columns)):
            return torch.zeros_like(y)
        places = [columns.index(name) for name in self.targets]
        scaling = self.catalog.record["scaling"]
        last = x[:, places, -1] * y.new_tensor(scaling["std"] or [1.0] * len(columns))[places]
        last += y.new_tensor(scaling["mean"] or [0.0] * len(columns))[places]
        return (last - y.new_tensor(self.record["mean"])) / y.new_tensor(self.record["std"])
