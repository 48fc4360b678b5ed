"""What a model is trained on and scored by, one value per row."""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn import functional

Probe = Literal["cluster", "probe"]


class Objective(ABC):
    score: Literal["accuracy", "nll", "negative_elbo"]
    supervised: ClassVar[bool]
    inputs: ClassVar[Literal["any", "unit", "binary"]] = "any"
    """What the inputs must be: `unit` is between 0 and 1."""
    probe: Probe | None = None
    """How labels are read off the outputs, where that takes the place of `scores`."""

    @abstractmethod
    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's negative log-likelihood, or a bound on it."""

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
    inputs = "binary"

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits(outputs, x.flatten(1), reduction="none")
        return each.sum(1)

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        log_p = torch.stack([-self.losses(variant, x, y) for variant in outputs])
        return math.log(len(outputs)) - log_p.logsumexp(0)


class Bound(Objective):
    """The outputs of a row are its negative ELBO in nats, its cluster, and then its code."""

    supervised = False
    inputs = "unit"

    def __init__(self, probe: Probe | None = None) -> None:
        self.probe, self.score = probe, "accuracy" if probe else "negative_elbo"

    @staticmethod
    def join(bound: Tensor, cluster: Tensor, code: Tensor) -> Tensor:
        return torch.cat([bound[:, None], cluster[:, None].to(bound.dtype), code], 1)

    @staticmethod
    def split(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return outputs[:, 0], outputs[:, 1].long(), outputs[:, 2:]

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0]

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return outputs[0][:, 0]
