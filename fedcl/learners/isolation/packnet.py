"""PackNet (Mallya and Lazebnik 2018).

A task trains the free weights. In each layer the smallest `fraction` of them are then set to 0 and
stay free, and the rest are retrained and frozen. Task t runs with the weights of tasks 1 to t.
"""

from dataclasses import replace
from typing import Annotated, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.learners.isolation.isolating import Claiming, beside, set_up_for
from fedcl.methods import Client, Frozen, Sample, fit

_BATCH = 64


class PackNet(Claiming):
    """Prunes the network after each task, and packs the next task into the weights set free."""

    stores: ClassVar[str] = "the task of each weight, and each task's biases and head"

    fraction: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of a layer's free weights that a task leaves to later ones."""
    retraining_steps: NonNegativeInt = 50
    """Steps of Adam after pruning, on 64 rows each."""
    retraining_lr: PositiveFloat = 0.001
    """Their learning rate."""

    def places(self, kernel: Tensor) -> tuple[int, ...]:
        return tuple(kernel.shape)

    def claims(self, client: Client) -> Tensors:
        # The last download is common to all clients, so all prune alike. In a task's first round
        # it has learned nothing of the task.
        learned = set_up_for(client.received) == client.position
        weights, claims = client.received if learned else client.weights, {}
        for kernel, taken in self.taken(client).items():
            size = weights[kernel].abs().masked_fill(taken, -1).flatten()
            count = round((1 - self.fraction) * int((~taken).sum()))
            largest = size.argsort(descending=True, stable=True)[:count]
            claims[kernel] = torch.zeros_like(taken).flatten().index_fill(0, largest, True)
            claims[kernel] = claims[kernel].view_as(taken)
        return claims

    def finish(self, client: Client) -> Client:
        taken, client = self.taken(client), super().finish(client)
        layout, weights, net = client.layout, client.weights, client.net("retraining")
        own = {k: (weights[f"{k}:owner"] == client.position + 1) & ~taken[k] for k in taken}
        earlier = {kernel: weights[kernel] * taken[kernel] for kernel in taken}

        def pruned(trained: Tensors) -> Tensors:
            return trained | {k: torch.where(own[k], trained[k], earlier[k]) for k in own}

        def loss(trained: Tensors, batch: Sample) -> Tensor:
            outputs = net(weights | pruned(trained), batch.x) + batch.closed
            return net.losses(outputs, batch.x, batch.y).mean()

        trained = {name: weights[name] for name in beside(layout, layout.buffers)}
        if client.practised and self.retraining_steps:
            # A client that missed the task's last round ends it in any later one, to the same end.
            timeless = replace(client, round=0)
            rows = timeless.examples(self.retraining_steps * _BATCH)
            batches = rows.batches(_BATCH, self.retraining_steps, timeless.generator("retraining"))
            trained = fit(trained, loss, batches, self.retraining_lr)
        return client.with_weights(pruned(trained))

    def entries(self, client: Client, taken: Tensors) -> Frozen:
        return taken

    def restore(self, client: Client, position: int, kept: Tensors) -> Tensors:
        return kept | {
            kernel: client.weights[kernel].where((used > 0) & (used <= position + 1), 0)
            for kernel, used in client.state["used"].items()
        }
