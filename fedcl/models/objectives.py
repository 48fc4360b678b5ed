"""What a model is trained on and scored by, one value per row."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional


class Objective(ABC):
    score: ClassVar[Literal["accuracy", "nll"]]
    supervised: ClassVar[bool]

    @abstractmethod
    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's negative log-likelihood."""

    @abstractmethod
    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Each row's score, given the outputs of each of the model's variants."""


class Classification(Objective):
    score = "accuracy"
    supervised = True

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return functional.cross_entropy(outputs, y, reduction="none")

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return outputs[0].argmax(1) == y


class BinaryDensity(Objective):
    """One Bernoulli logit per input. Variants are scored as their uniform mixture, in nats."""

    score = "nll"
    supervised = False

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits(outputs, x.flatten(1), reduction="none")
        return each.sum(1)

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        log_p = torch.stack([-self.losses(variant, x, y) for variant in outputs])
        return math.log(len(outputs)) - log_p.logsumexp(0)
