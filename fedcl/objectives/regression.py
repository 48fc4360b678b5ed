"""Regression: the model gives standardised targets, and is scored by RMSE in the user's units."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.data.record import TargetsRecord
from fedcl.objectives.base import FisherLabels, Objective, Table
from fedcl.objectives.classification import checked_outputs, head_masks
from fedcl.objectives.errors import ERROR_METRICS, ErrorTally
from fedcl.objectives.tally import Predicted


class Regression(Objective):
    """A row's target is a vector. The loss is that of a Gaussian with variance 1 around it.

    In the `task` setting each task has an output for each target, and the others are masked.
    """

    score = "rmse"
    has_head = True
    metrics = ERROR_METRICS

    def __init__(self, record: TargetsRecord, catalog: Catalog) -> None:
        self.targets = tuple(record["names"])
        self.mean = record["mean"]
        self.std = record["std"]
        self.tally = ErrorTally(record)
        self.target_bytes = 4 * len(self.targets)
        scaling = catalog.record["scaling"]
        columns = catalog.record["columns"]
        self._last = [columns.index(name) for name in self.targets if name in columns]
        """The inputs that hold the targets' own past, if this is a forecast that has them all."""
        if not record["forecast"] or len(self._last) < len(self.targets):
            self._last = []
        self._input_mean = [(scaling["mean"] or [0.0] * len(columns))[at] for at in self._last]
        self._input_std = [(scaling["std"] or [1.0] * len(columns))[at] for at in self._last]

    def check_data(self, catalog: Catalog, model: str) -> None:
        return

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return (self.predictions(outputs) - y).square().sum(-1) / 2

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        errors = (self.predictions(outputs[0]) - y).double()
        return (errors * errors.new_tensor(self.std)).square().mean(1)

    def blind_loss(self, targets: np.ndarray, catalog: Catalog) -> float:
        return float(np.square(targets, dtype=np.float64).sum(1).mean()) / 2

    def mean_score(self, mean: float) -> float:
        return math.sqrt(mean)

    def predictions(self, outputs: Tensor) -> Tensor:
        if outputs.shape[-1] == len(self.targets):
            return outputs
        heads: Tensor = outputs.masked_fill(outputs.isneginf(), 0).unflatten(
            -1, (-1, len(self.targets))
        )
        return heads.sum(-2)

    def in_user_units(self, outputs: Tensor) -> Tensor:
        predicted = self.predictions(outputs).double()
        return predicted * predicted.new_tensor(self.std) + predicted.new_tensor(self.mean)

    def score_in_user_units(self, returned: Tensor, x: Tensor, y: Tensor) -> float:
        return float((returned - self.in_user_units(y)).square().mean().sqrt())

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        return values.squeeze(1).tolist()

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        if probabilities:
            raise InputError("--probabilities needs labels, and this model predicts numbers")
        header = names if len(names) > 1 else ["prediction"]
        rows = ([float(f"{value:.8g}") for value in row] for block in blocks for row in block)
        return header, rows

    def answers(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The targets, the predictions and the baseline's, all standardised and side by side."""
        y = y.double()
        naive = torch.zeros_like(y)
        if self._last:
            last = x[:, self._last, -1] * y.new_tensor(self._input_std)
            naive = last + y.new_tensor(self._input_mean) - y.new_tensor(self.mean)
            naive /= y.new_tensor(self.std)
        return torch.cat([y, self.predictions(outputs).double(), naive], 1)

    def first_target(self, answers: Predicted) -> np.ndarray:
        pairs: np.ndarray = answers[[1, 1 + len(self.targets)]] * self.std[0] + self.mean[0]
        return pairs

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        gaps = student.masked_fill(~among, 0) - teacher.masked_fill(~among, 0)
        return (gaps / temperature).square().sum(-1) / 2

    def imitation_loss(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float | None
    ) -> Tensor:
        # A number has no most likely class and nothing to soften, so it is always distilled.
        return self.divergence(student, teacher, among, 1).mean()

    def require_targets(self, refusal: str, key: str = "") -> None:
        return None

    def task_masks(self, catalog: Catalog) -> Tensor | None:
        return head_masks(catalog)

    def checked(self, outputs: Tensor, rows: int, catalog: Catalog, training: bool) -> Tensor:
        if isinstance(outputs, Tensor) and outputs.ndim < 2 and catalog.outputs == 1:
            outputs = outputs.reshape(-1, 1)  # One number for each row, as squeeze() leaves it.
        return checked_outputs(outputs, rows, catalog, training, "numbers")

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
