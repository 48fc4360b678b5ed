"""The objective: the one place that knows what a model's targets and outputs mean."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.metrics.names import NEED_OBJECTIVE, Metric
from fedcl.objectives.tally import Predicted, Tally

Probe = Literal["cluster", "probe"]
FisherLabels = Literal["true", "predicted", "sampled", "exact"]
Table = tuple[list[str], Iterator[Sequence[Any]]]
"""A header, and the cells of each row."""


class Objective(ABC):
    """Owns a model's targets: their masks, the loss, the prediction and the score.

    The defaults here suit a model that learns from its inputs alone.
    """

    score: str
    """The name of the score. `fedcl.metrics.names.SCORES` gives its direction and range."""
    has_head: ClassVar[bool] = False
    """Whether a last layer makes the outputs, and the targets decide its size."""
    target_bytes: int = 0
    """The size of one row's target, for counting what a client stores."""
    targets: tuple[str, ...] = ()
    """The names of the numbers that it predicts, if it predicts numbers."""
    tally: Tally[Any, Any] | None = None
    """What the last evaluation makes of each row's `answers`, for figures beyond the score."""
    metrics: tuple[Metric, ...] = ()
    """Those that it defines among the metrics of `fedcl.metrics.names.NEED_OBJECTIVE`."""
    probe: Probe | None = None
    """How labels are read off the outputs, where that takes the place of `scores`."""

    @abstractmethod
    def check_data(self, catalog: Catalog, model: str) -> None:
        """Raise InputError if the model of this name cannot learn from such data."""

    @abstractmethod
    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's negative log-likelihood, or a bound on it."""

    @abstractmethod
    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Each row's score, given the outputs of each of the model's variants."""

    def blind_loss(self, targets: np.ndarray, catalog: Catalog) -> float:
        """The mean loss on rows with these `targets` of a model that ignores its inputs.

        The default is that of a coin toss for each input.
        """
        return math.prod(catalog.input_shape) * math.log(2)

    def mean_score(self, mean: float) -> float:
        """The score of some rows, given the mean of their `scores`."""
        return mean

    def answers(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Of the shape (rows, values): each row's target, and then its prediction."""
        return torch.stack([y, self.predictions(outputs)], 1)

    def first_target(self, answers: Predicted) -> np.ndarray:
        """For the first of `targets`, the actual values above the predicted, in the user's unit."""
        raise NotImplementedError

    def why_undefined(self, metric: Metric) -> str | None:
        """Why this objective has no such metric. None if it has."""
        return None if metric in self.metrics else NEED_OBJECTIVE.get(metric)

    def in_user_units(self, outputs: Tensor) -> Tensor:
        """What a trained model returns to its user for these masked outputs."""
        return outputs

    def score_in_user_units(self, returned: Tensor, x: Tensor, y: Tensor) -> float:
        """The score of some rows, given what `in_user_units` has returned for them."""
        return self.mean_score(float(self.scores([returned], x, y).double().mean()))

    def predicted_values(self, returned: Tensor) -> Tensor:
        """From what `in_user_units` has returned, a value for each of `labels` or `targets`."""
        return returned

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        """What a trained model's `predict` gives for each row of `predicted_values`."""
        raise NotImplementedError

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        """What `fedcl predict` writes for blocks of `predicted_values` that have these names."""
        raise NotImplementedError

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        """For distillation, each row's KL(teacher || student) over the outputs `among`."""
        raise NotImplementedError

    def divergence_over_all(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        """As `divergence`, but the student's other outputs compete with those `among`."""
        return self.divergence(student, teacher, among, temperature)

    def imitation_loss(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float | None
    ) -> Tensor:
        """The mean loss on rows whose targets are a teacher's outputs `among`.

        Without a `temperature`, the teacher's best answers take the place of its outputs.
        """
        raise NotImplementedError

    def predictions(self, outputs: Tensor) -> Tensor:
        """Each row's prediction of its target."""
        return outputs

    def labels(self, catalog: Catalog) -> tuple[str, ...]:
        """The label that each output stands for. Empty if outputs stand for no labels."""
        return ()

    def require_classes(self, refusal: str, key: str = "") -> None:
        """For code that works on classes alone: raise `refusal` unless outputs are their logits."""
        raise InputError(refusal, key)

    def require_targets(self, refusal: str, key: str = "") -> None:
        """For code that needs labels or numbers to predict: raise `refusal` if there are none."""
        self.require_classes(refusal, key)

    def task_masks(self, catalog: Catalog) -> Tensor | None:
        """The logit mask of each task's rows, of the shape (tasks, outputs), if tasks have heads.

        A mask is added to the outputs. It is 0 for allowed outputs and -inf for the others.
        """
        return None

    def class_mask(self, catalog: Catalog, tasks: Iterable[int]) -> Tensor | None:
        """The logit mask of a model that has met only these tasks, if it closes any output."""
        return None

    def checked(self, outputs: Tensor, rows: int, catalog: Catalog, training: bool) -> Tensor:
        """What a user's model returned for so many rows. Raises InputError if it is no use."""
        return outputs

    def check_range(self, outputs: Tensor, training: bool) -> None:
        """Raise InputError if outputs at mild and at extreme weights show a wrong last layer."""
        return

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        """Losses for each row, whose squared gradients add up to the Fisher information.

        `labels` says where targets come from, and `noise` has a uniform draw for each row.
        """
        yield self.losses(outputs, x, y)
