"""The variational autoencoder (Kingma and Welling 2014).

    -log p(x) <= E_q(z|x)[-log p(x|z)] + KL(q(z|x) || N(0, I))

The posterior is a diagonal Gaussian, and the decoder gives one Bernoulli logit per input.
"""

import math
from collections import OrderedDict
from itertools import pairwise
from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.functional import softplus

from fedcl.models.model import Model, Shape
from fedcl.objectives.base import Objective
from fedcl.objectives.density import Bound, ClusteredBound, ProbedBound

_MIN_DEVIATION = 1e-4


class VAE(Model):
    """A latent-variable model of inputs between 0 and 1. It trains without labels."""

    standard_layers: ClassVar[bool] = True

    hidden: tuple[PositiveInt, ...] = (200, 200)
    """The widths of the encoder's hidden layers. The decoder has them in reverse."""
    latents: PositiveInt = 32
    """The size of a row's code. Raise it for complex inputs."""
    score: Literal["elbo", "probe", "cluster"] = "elbo"
    """`elbo` is the negative ELBO, an upper bound on the NLL. The others are accuracies of labels
    taken from training rows: from the five with the nearest codes, or from the row's cluster."""

    @property
    def objective(self) -> Objective:
        """The autoencoder is trained by its negative ELBO."""
        return {"elbo": Bound, "probe": ProbedBound, "cluster": ClusteredBound}[self.score]()

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        return Autoencoder(math.prod(input_shape), self.hidden, self.latents)


class Noise(nn.Module):
    """`size` standard normal numbers for each row. In a run they follow from the seed."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return torch.randn(len(x), self.size, dtype=x.dtype, device=x.device)


class Autoencoder(nn.Module):
    """A dense variational autoencoder with a Gaussian code and Bernoulli outputs."""

    def __init__(self, inputs: int, hidden: Shape, latents: int) -> None:
        super().__init__()
        widths = (inputs, *hidden)
        self.encoder = _dense(widths)
        self.posterior = nn.Linear(widths[-1], 2 * latents)
        self.noise = Noise(latents)
        self.decoder = _dense((latents, *reversed(widths)))[:-1]

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        mean, deviation = gaussian(self.posterior(self.encoder(x)))
        logits = self.decoder(mean + deviation * self.noise(x))
        bound = bernoulli_nll(logits, x) + kl_to_prior(mean, deviation).sum(1)
        return Bound.join(bound, torch.zeros_like(bound), mean)


def _dense(widths: Shape) -> nn.Sequential:
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for number, (inputs, outputs) in enumerate(pairwise(widths), 1):
        layers[f"fc{number}"] = nn.Linear(inputs, outputs)
        layers[f"fc{number}_relu"] = nn.ReLU()
    return nn.Sequential(layers)


def gaussian(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """Means and standard deviations. A softplus, unlike an exponential, cannot overflow."""
    mean, raw = outputs.chunk(2, -1)
    return mean, softplus(raw) + _MIN_DEVIATION


def kl_to_prior(mean: Tensor, deviation: Tensor) -> Tensor:
    """KL(N(mean, deviation^2) || N(0, 1)), for each latent."""
    return (mean.square() + deviation.square() - 1) / 2 - deviation.log()


def bernoulli_nll(logits: Tensor, x: Tensor) -> Tensor:
    """-log p(x|z), summed over the last axis."""
    return (softplus(logits) - x * logits).sum(-1)
