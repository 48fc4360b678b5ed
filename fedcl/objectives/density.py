"""Density estimation: a model learns the distribution of its inputs, and is scored in nats."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.objectives.base import Objective, Probe
from fedcl.objectives.confusion import CONFUSION_METRICS, ConfusionTally


class BinaryDensity(Objective):
    """One Bernoulli logit for each input. A model's variants are scored as a uniform mixture."""

    score = "nll"

    def check_data(self, catalog: Catalog, model: str) -> None:
        if not catalog.binary:
            raise InputError(
                f"'{model}' models inputs of 0 and 1, and these are not. Set data.binarize: true "
                "and leave them unscaled and unrotated.",
                "model",
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        each = functional.binary_cross_entropy_with_logits(outputs, x.flatten(1), reduction="none")
        return each.sum(1)

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        log_p = torch.stack([-self.losses(variant, x, y) for variant in outputs])
        return math.log(len(outputs)) - log_p.logsumexp(0)


class Bound(Objective):
    """A VAE's bound. A row's outputs are its negative ELBO, its cluster, and then its code.

    With a `probe`, the model is still trained on the bound, and is scored by accuracy.
    """

    def __init__(self, probe: Probe | None = None) -> None:
        self.probe = probe
        self.score = "accuracy" if probe else "negative_elbo"
        if probe:
            self.tally = ConfusionTally()
            self.metrics = CONFUSION_METRICS

    @staticmethod
    def join(bound: Tensor, cluster: Tensor, code: Tensor) -> Tensor:
        """The three parts as one tensor of outputs."""
        return torch.cat([bound[:, None], cluster[:, None].to(bound.dtype), code], 1)

    @staticmethod
    def split(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The bound, the cluster and the code of each row."""
        return outputs[:, 0], outputs[:, 1].long(), outputs[:, 2:]

    def check_data(self, catalog: Catalog, model: str) -> None:
        if self.probe and catalog.outputs == 0:
            raise InputError("this data has no labels to score by. Use 'elbo'.", "model.score")
        scaling = catalog.record["scaling"]
        if not (catalog.binary or (scaling["divisor"] != 1 and not scaling["std"])):
            raise InputError(
                f"'{model}' models pixels between 0 and 1, or zeros and ones, and these are "
                "neither. Leave them unstandardised, or set data.binarize: true.",
                "model",
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return outputs[:, 0]

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return outputs[0][:, 0]
