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
from fedcl.learners.isolation.base import CapacityAllocation, trained_names
from fedcl.learners.shared.task_setup import prepared_position
from fedcl.methods import Client, Frozen, Sample, fit

_BATCH = 64


class PackNet(CapacityAllocation):
    """Prunes the network after each task, and packs the next task into the weights set free."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    stores: ClassVar[str] = "the task of each weight, and each task's biases and head"

    fraction: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """The share of a layer's free weights that a task leaves to later ones. Raise it for a long
    sequence of tasks."""
    retraining_steps: NonNegativeInt = 50
    """The steps of Adam after pruning, on 64 rows each. Raise it if pruning costs accuracy."""
    retraining_lr: PositiveFloat = 0.001
    """The learning rate of those steps. Lower it if retraining is unstable."""

    def mask_shape(self, kernel: Tensor) -> tuple[int, ...]:
        return tuple(kernel.shape)

    def task_masks(self, client: Client) -> Tensors:
        # Rank by the last download, which all clients have, so that all prune alike. In a task's
        # first round that download knows nothing of the task, so rank by the client's own weights.
        learned = prepared_position(client.received) == client.position
        weights = client.received if learned else client.weights
        masks = {}
        for kernel, taken in self.allocated(client).items():
            size = weights[kernel].abs().masked_fill(taken, -1).flatten()
            count = round((1 - self.fraction) * int((~taken).sum()))
            largest = size.argsort(descending=True, stable=True)[:count]
            claimed = torch.zeros_like(taken).flatten().index_fill(0, largest, value=True)
            masks[kernel] = claimed.view_as(taken)
        return masks

    def finalize_task(self, client: Client) -> Client:
        taken = self.allocated(client)
        client = super().finalize_task(client)
        layout = client.layout
        weights = client.weights
        net = client.net("retraining")
        claimed = {k: (weights[f"{k}:owner"] == client.position + 1) & ~taken[k] for k in taken}
        earlier = {kernel: weights[kernel] * taken[kernel] for kernel in taken}

        def pruned(trained: Tensors) -> Tensors:
            return trained | {k: torch.where(claimed[k], trained[k], earlier[k]) for k in claimed}

        def loss(trained: Tensors, batch: Sample) -> Tensor:
            outputs = net(weights | pruned(trained), batch.x) + batch.closed
            return net.losses(outputs, batch.x, batch.y).mean()

        trained = {name: weights[name] for name in trained_names(layout, layout.buffers)}
        if client.practised and self.retraining_steps:
            # Random draws ignore the round, so a client that ends the task late retrains alike.
            roundless = replace(client, round=0)
            rows = roundless.examples(self.retraining_steps * _BATCH)
            batches = rows.batches(_BATCH, self.retraining_steps, roundless.generator("retraining"))
            trained = fit(trained, loss, batches, self.retraining_lr)
        return client.with_weights(pruned(trained))

    def frozen_entries(self, client: Client, taken: Tensors) -> Frozen:
        return taken

    def restore(self, client: Client, position: int, kept: Tensors) -> Tensors:
        return kept | {
            kernel: client.weights[kernel].where((used > 0) & (used <= position + 1), 0)
            for kernel, used in client.state["used"].items()
        }
