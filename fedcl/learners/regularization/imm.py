"""Incremental moment matching (Lee et al. 2017).

Task t starts from theta_old and trains under (l2 / 2) |theta - theta_old|^2. Then, with a = 1 / t:

    mean:  theta <- (1 - a) theta_old + a theta
    mode:  theta <- ((1 - a) F theta_old + a F_t theta) / F',   F <- F' = (1 - a) F + a F_t
"""

from typing import Annotated, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.learners.regularization.consolidation import Consolidation
from fedcl.methods import Client, Penalty


class IMM(Consolidation):
    """At a task's end, merges the weights that it has led to with those that it began with."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")
    stores: ClassVar[str] = "the weights that a task began with and, for `mode`, their Fisher"

    merge: Literal["mean", "mode"] = "mean"
    """How weights are merged: `mean` lets tasks count alike, and `mode` weighs each weight by its
    Fisher information, which costs a pass over the task."""
    l2: NonNegativeFloat = 1e-4
    """The weight of the pull towards the weights that the task began with. Raise it if merged
    models score worse than their parts."""
    alpha: Annotated[float, Field(gt=0, le=1)] | None = None
    """The new task's share in a merge. By default 1 / t, so that all tasks count alike. Raise it to
    favour the latest task."""
    examples: PositiveInt | None = None
    """How many of the task's rows the Fisher of `mode` is estimated on. By default all. Set it to
    save time on large tasks."""

    def breaks_privacy(self) -> str | None:
        if self.merge == "mode":
            return "its Fisher information comes from rows, and is not clipped"
        return None

    def start_task(self, client: Client) -> Client:
        return client.remember(old=_trainable(client) if client.position else {})

    def penalty(self, client: Client) -> Penalty:
        return Penalty.quadratic(self.l2 / 2, client.state["old"])

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        return client.remember(trained=_trainable(client))

    def end_task(self, client: Client) -> Client:
        if not client.practised:
            return client
        alpha = self.alpha if self.alpha and client.position else 1 / (client.position + 1)
        shares: dict[str, Tensor] = {}
        if self.merge == "mode":
            fisher = client.fisher("true", self.examples)
            before = client.state.get("fisher", {})
            total = {n: (1 - alpha) * before.get(n, 0) + alpha * f for n, f in fisher.items()}
            shares = {n: (alpha * fisher[n] / f).where(f > 0, alpha) for n, f in total.items()}
            client = client.remember(fisher=total)
        # A client that misses a task's last round ends the task after its next download. The other
        # clients have merged those weights already, so merge only weights that it trained itself.
        merged = {
            name: old.lerp(client.weights[name], shares.get(name, alpha))
            for name, old in client.state["old"].items()
            if torch.equal(client.weights[name], client.state["trained"][name])
        }
        return client.with_weights(merged).remember(old={}, trained={})


def _trainable(client: Client) -> Tensors:
    return {name: client.weights[name] for name in client.layout.trainable}
