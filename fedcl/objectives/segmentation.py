"""Segmentation: a class for each pixel, learned by cross-entropy and soft Dice, scored by Dice."""

import math
from collections.abc import Iterable, Iterator
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedcl.data.record import TargetKind
from fedcl.objectives.base import FisherLabels, Objective
from fedcl.objectives.classification import divergence, divergence_over_all
from fedcl.objectives.outputs import check_logits, checked_outputs, unmet_mask

_SMOOTHING = 1.0
"""In pixels. It gives the soft Dice of an image with nothing to find, and nothing found, as 1."""


class Segmentation(Objective):
    """A row's target is the class of each pixel, or -1 where it is ignored. Class 0 is background.

    The score is the mean Dice of the other classes that the masks have. A class that they lack has
    no Dice: a single stray pixel would give it 0, and halve the score of a task with one class.
    """

    score: ClassVar[str] = "dice"
    takes: ClassVar[tuple[TargetKind, ...]] = ("masks",)

    @property
    def labels(self) -> tuple[str, ...]:
        return self.catalog.output_names

    @property
    def targets(self) -> tuple[str, ...]:
        return ()

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (self.catalog.outputs, *self.catalog.input_shape[1:])

    @property
    def target_bytes(self) -> int:
        return 8 * math.prod(self.catalog.input_shape[1:])

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The pixels' mean cross-entropy, plus 1 less the soft Dice of all but the background."""
        log_p = outputs.flatten(2).log_softmax(1)
        y = y.flatten(1)
        log_right = log_p.gather(1, y.clamp_min(0)[:, None])[:, 0]
        known = (y >= 0) & ~log_right.isneginf()  # A late row may have a class that is closed.
        log_right = log_right.where(known, 0)
        foreground = known & (y > 0)
        cross_entropy = -log_right.sum(1) / known.sum(1).clamp_min(1)
        overlap = (log_right.exp() * foreground).sum(1)
        found = ((1 - log_p[:, 0].exp()) * known).sum(1)
        dice = (2 * overlap + _SMOOTHING) / (found + foreground.sum(1) + _SMOOTHING)
        return cross_entropy + 1 - dice

    def blind_loss(self, targets: np.ndarray) -> float:
        return math.log(self.catalog.outputs) + 1

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        yield self.losses(outputs, x, outputs.argmax(1) if labels == "predicted" else y)

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """By class, the pixels that were found rightly, that were found, and that have it."""
        known = y >= 0
        predicted = outputs.max(1).indices[known]
        y = y[known]
        pixels = y[predicted == y], predicted, y
        return torch.stack([each.bincount(minlength=outputs.shape[1]) for each in pixels])

    def score_of(self, statistics: Tensor) -> float | None:
        right, found, actual = statistics[:, 1:]
        occurs = actual > 0
        return float((2 * right / (found + actual))[occurs].mean()) if occurs.any() else None

    def predicted_values(self, returned: Tensor, x: Tensor) -> Tensor:
        """The mask, with the values that the classes have in the user's masks."""
        values = torch.tensor(list(map(int, self.labels)), dtype=torch.int32)
        return values[returned.max(1).indices]

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        return divergence(student, teacher, among, temperature)

    def divergence_over_all(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        return divergence_over_all(student, teacher, among, temperature)

    def class_mask(self, tasks: Iterable[int]) -> Tensor | None:
        mask = unmet_mask(self.catalog, tasks)
        return None if mask is None else mask.view(self.open_mask().shape)

    def checked(self, outputs: object, rows: int, training: bool) -> Tensor:
        return checked_outputs(outputs, (rows, *self.output_shape), training, "logits")

    def check_range(self, outputs: Tensor, training: bool) -> None:
        check_logits(outputs.movedim(1, -1).flatten(0, -2), training)
