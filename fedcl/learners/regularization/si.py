"""Synaptic intelligence (Zenke et al. 2017).

    c sum Omega (theta - theta_last)^2,   Omega += w / (Delta^2 + xi)

Over a task's steps, w sums -gradient x step and Delta sums the steps. Both leave out what downloads
do to the weights: the client has no gradient for that part of the way.
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveFloat

from fedcl.core.tensors import Tensors
from fedcl.learners.regularization.consolidation import ImportancePenalty
from fedcl.methods import Client, Step


class SI(ImportancePenalty):
    """Holds each weight near its past value, as firmly as its moves have lowered past losses."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")

    strength: NonNegativeFloat = 1.0
    """The weight of the penalty (c in the paper). Raise it to forget less; too much blocks new
    tasks."""
    damping: PositiveFloat = 0.1
    """What bounds the importance of a weight that has hardly moved (xi in the paper). Raise it if
    the penalty makes training unstable."""

    def step_inputs(self, client: Client) -> Tensors:
        path: Tensors = client.state.get("path") or {
            name: torch.zeros_like(client.weights[name]) for name in client.layout.trainable
        }
        return path

    def after_step(self, step: Step, gradients: Tensors, moved: Tensors) -> Tensors:
        return {
            name: path.addcmul(gradients[name], step.weights[name] - moved[name])
            for name, path in step.inputs.items()
            if name in gradients
        }

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        before = client.state.get("change", {})
        change = {n: before.get(n, 0) + client.weights[n] - client.received[n] for n in inputs}
        return client.remember(path=inputs, change=change)

    def end_task(self, client: Client) -> Client:
        if not client.practised:
            return client
        old = client.state.get("importance", {})
        change = client.state["change"]
        # Momentum can carry a weight uphill, and a negative importance would push it away.
        importance = {
            name: (old.get(name, 0) + path / (change[name].square() + self.damping)).clamp_min(0)
            for name, path in client.state["path"].items()
        }
        return self.consolidate(client, importance)
