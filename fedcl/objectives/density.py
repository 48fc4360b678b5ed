"""Density estimation: a model learns the distribution of its inputs, and is scored in nats."""

import math
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.metrics.names import Metric
from fedcl.objectives.base import Objective, Probe
from fedcl.objectives.confusion import CONFUSION_METRICS, ConfusionTally


class Density(Objective):
    """An objective whose model learns from its inputs alone, and predicts nothing."""

    has_head: ClassVar[bool] = False
    predicts: ClassVar[bool] = False

    @property
    def output_shape(self) -> tuple[int, ...]:
        return (0,)

    @property
    def target_bytes(self) -> int:
        return 0

    def blind_loss(self, targets: np.ndarray) -> float:
        """That of a coin toss for each input."""
        return math.prod(self.catalog.input_shape) * math.log(2)

    def in_user_units(self, outputs: Tensor) -> Tensor:
        return outputs

    def checked(self, outputs: Tensor, rows: int, training: bool) -> Tensor:
        return outputs


class BinaryDensity(Density):
    """One Bernoulli logit for each input. A model's variants are scored as a uniform mixture."""

    score: ClassVar[str] = "nll"

    def check_data(self, model: str) -> None:
        if not self.catalog.binary:
            raise InputError(
                f"'{model}' models inputs of 0 and 1, and these are not. Set data.binarize: true "
                "and leave them unscaled and unrotated.",
                "model",
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits(outputs, x.flatten(1), reduction="none")
        return each.sum(1)

    def scores_of_variants(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        log_p = torch.stack([-self.losses(variant, x, y) for variant in outputs])
        return math.log(len(outputs)) - log_p.logsumexp(0)


class Bound(Density):
    """A VAE's bound. A row's outputs are its negative ELBO, its cluster, and then its code."""

    score: ClassVar[str] = "negative_elbo"

    @property
    def row_score(self) -> str:
        return Bound.score

    @staticmethod
    def join(bound: Tensor, cluster: Tensor, code: Tensor) -> Tensor:
        """The three parts as one tensor of outputs."""
        return torch.cat([bound[:, None], cluster[:, None].to(bound.dtype), code], 1)

    @staticmethod
    def split(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bound, the cluster and the code of each row."""
        return outputs[:, 0], outputs[:, 1].long(), outputs[:, 2:]

    def check_data(self, model: str) -> None:
        catalog = self.catalog
        scaling = catalog.record["scaling"]
        if not (catalog.binary or (scaling["divisor"] != 1 and not scaling["std"])):
            raise InputError(
                f"'{model}' models pixels between 0 and 1, or zeros and ones, and these are "
                "neither. Leave them unstandardised, or set data.binarize: true.",
                "model",
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0]


class ProbedBound(Bound):
    """A VAE that is trained on its bound, and scored by the labels of the nearest codes."""

    score: ClassVar[str] = "accuracy"
    probe: ClassVar[Probe] = "probe"

    @property
    def tally(self) -> ConfusionTally:
        return ConfusionTally()

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return CONFUSION_METRICS

    def check_data(self, model: str) -> None:
        if self.catalog.outputs == 0:
            raise InputError("this data has no labels to score by. Use 'elbo'.", "model.score")
        super().check_data(model)


class ClusteredBound(ProbedBound):
    """As `ProbedBound`, scored by the commonest label of each row's cluster."""

    probe: ClassVar[Probe] = "cluster"
