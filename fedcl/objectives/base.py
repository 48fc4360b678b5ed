"""The objective: the one place that knows what a model's targets and outputs mean."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, Literal

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data import Catalog

Probe = Literal["cluster", "probe"]
FisherLabels = Literal["true", "predicted", "sampled", "exact"]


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
    has_confusion: bool = False
    """Whether scoring predicts a label for each row, so that there is a confusion matrix."""
    keeps_answers: bool = False
    """Whether the last evaluation keeps each row's `answers`, for figures beyond the score."""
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

    def mean_score(self, mean: float) -> float:
        """The score of some rows, given the mean of their `scores`."""
        return mean

    def answers(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Of the shape (rows, values): each row's target, and then its prediction."""
        return torch.stack([y, self.predictions(outputs)], 1)

    def in_user_units(self, outputs: Tensor) -> Tensor:
        """What a trained model returns to its user for these masked outputs."""
        return outputs

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        """For distillation, each row's KL(teacher || student) over the outputs `among`."""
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
