"""Activation sharpening (French 1991).

A' = A + alpha (1 - A) for the k most active hidden units,   A' = A - alpha A for the others
loss + (1 / 2) sum of (A - A')^2,   with A' held constant
"""

from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor

from fedcl.learners.shared.requirements import require_hidden_layers
from fedcl.methods import Layout, Learner, Method, Step, Training
from fedcl.methods.capabilities import alters_network


class Sharpening(Learner):
    """Makes each row use a few hidden units strongly, so that rows overlap less."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    factor: Annotated[float, Field(ge=0, le=1)] = 0.1
    """How far activations are pushed towards 0 or 1 (alpha in the paper). Raise it for less overlap
    between rows."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 0.125
    """The share of the last hidden layer's units that is sharpened (k in the paper), and at least
    one. Lower it for sparser activations."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        require_hidden_layers(self.kind, layout)
        return []

    def refuses(self, other: Method) -> str | None:
        if alters_network(other):
            return "it would sharpen units other than those that run. Use one of them alone."
        return None

    def loss(self, step: Step) -> Tensor:
        # The rule is for activations between 0 and 1, which a ReLU's are not.
        active = step.net.eval().features(step.weights, step.x)[1].relu().tanh()
        old = active.detach()
        best = old.topk(max(1, round(self.fraction * old.shape[1]))).indices
        sharp = old.lerp(torch.zeros_like(old).scatter(1, best, 1.0), self.factor)
        return step.loss + step.mean((active - sharp).square().sum(1) / 2)
