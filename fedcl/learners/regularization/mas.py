"""Memory aware synapses (Aljundi et al. 2018).

lambda sum Omega (theta - theta_last)^2,   Omega += the mean over x of |d |f(x)|^2 / d theta|
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from fedcl.data import Indices
from fedcl.learners.regularization.consolidation import ImportancePenalty
from fedcl.methods import Client


class MAS(ImportancePenalty):
    """Holds each weight near its past value, as firmly as past tasks' outputs respond to it."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    strength: NonNegativeFloat = 0.1
    """The weight of the penalty (lambda in the paper). Raise it to forget less; too much blocks new
    tasks."""
    examples: PositiveInt | None = None
    """How many of the task's rows the importance is estimated on. By default all. Set it to save
    time on large tasks."""

    def end_task(self, client: Client) -> Client:
        if not client.practised:
            return client
        rows = client.rows(self.examples, client.generator("sensitivity"))
        importance = client.importance(rows, _squared_outputs, torch.abs)
        for name, old in client.state.get("importance", {}).items():
            importance[name] = importance[name] + old
        return self.consolidate(client, importance)


def _squared_outputs(outputs: Tensor, x: Tensor, y: Tensor, places: Indices) -> list[Tensor]:
    return [outputs.masked_fill(outputs.isneginf(), 0).square()]
