"""PILoRA (Guo et al. 2024): incremental low-rank adapters, and a prototype for each class.

W = W_0 + (sum_t B_t)(sum_t A_t),   for the queries and values of some blocks
client:  loss = CE(-d) + pull d_y + sparsity |A_t|_1 + orthogonality sum_{s<t} |A_s A_t^T|_1
server:  c = sum_k softmax_k(closeness_k / temperature) c_k;  A_t and B_t are averaged

d is the root mean square distance from the features to each prototype c. A client's closeness is 1
over the summed distances from its prototype to the clients' mean features of that class, scaled
to run from 0 to 1 over the clients.
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor
from torch.nn.functional import pad

from fedcl.core.tensors import Tensors
from fedcl.learners.shared import backbone
from fedcl.learners.shared.backbone import Blocks, PartPerTask, by_task, token_width, uniform
from fedcl.learners.shared.distillation import one_hot
from fedcl.methods import Client, Layout, Passes, Server, Step, Training, Update
from fedcl.methods.averaging import average
from fedcl.methods.strategy import mismatch
from fedcl.models.adapters import adapter
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.strategies.base import Strategy

MEANS = "means"
"""The part that holds a client's mean features, each under the number of its class."""


class PILoRA(PartPerTask, Strategy):
    """Each task adds to one low-rank adapter. The server weighs clients' prototypes by how near
    they are to all clients' features."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    reveals: ClassVar[str] = "its adapter and prototypes, and each class's mean feature"
    schedules: ClassVar[tuple[str, ...]] = ("sync",)

    rank: Annotated[int, Field(ge=1, le=1024)] = 4
    """The rank of the adapters. A higher rank learns more, and costs more bytes."""
    blocks: Blocks = (0,)
    """The blocks, counted from 0, whose queries and values are adapted."""
    adapter_rate: PositiveFloat = 0.005
    """The adapters' learning rate as a share of `training.lr`, which is the prototypes'. Raise it
    if the images are unlike those that the backbone was trained on."""
    pull: NonNegativeFloat = 0.001
    """The weight of the distance to the true class's prototype (lambda in the paper). Raise it to
    keep prototypes nearer to their classes."""
    sparsity: NonNegativeFloat = 0.01
    """The weight of the L1 norm of the task's A. Raise it for adapters that change less."""
    orthogonality: NonNegativeFloat = 0.5
    """The weight of the overlap between the task's A and earlier tasks' (gamma in the paper). Raise
    it to forget less."""
    temperature: PositiveFloat = 0.2
    """Of the softmax over clients. Lower it to favour the best client's prototype more."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        backbone.require_vit(self.kind, layout, self.blocks, "strategy.blocks")
        return super().review(layout, training)

    def new_part(self, layout: Layout, draw: np.random.Generator) -> Tensors:
        """Their first axes are the block, and then 0 for its queries and 1 for its values."""
        blocks = len(self.blocks)
        width = token_width(layout)
        a = uniform(draw, width**-0.5, blocks, 2, self.rank, width)
        return {"a": a, "b": torch.zeros(blocks, 2, width, self.rank)}

    # The client. The rows of the head's weight are the prototypes.

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        a = by_task(weights, "a")
        b = by_task(weights, "b")
        counted = backbone.begun(weights, len(a)).to(a.dtype)
        a = torch.tensordot(counted, a, 1)
        b = torch.tensordot(counted, b, 1)
        for n, block in enumerate(self.blocks):
            # One layer makes the queries, the keys and the values, in that order.
            queries = pad(b[n, 0], (0, self.rank))
            values = pad(b[n, 1], (self.rank, 0))
            joined = torch.cat([queries, torch.zeros_like(queries), values])
            kernel = f"blocks.{block}.attn.qkv.weight"
            weights = weights | adapter(kernel, a[n].flatten(0, 1), joined)
        features = net.features(weights, x)[1]
        net.kept["features"] = features
        gaps = features[:, None] - weights[str(net.layout.head)]
        return -gaps.square().mean(2).clamp_min(1e-24).sqrt()

    def loss(self, step: Step) -> Tensor:
        a = by_task(step.weights, "a")
        now = backbone.current(step.weights)
        task_a = a[now]
        earlier = torch.arange(len(a), device=now.device) < now
        overlaps = (a @ task_a.mT).abs().flatten(1).sum(1)
        distance = -step.outputs.gather(1, step.y[:, None]).squeeze(1)
        loss = step.loss + self.pull * step.mean(distance) + self.sparsity * task_a.abs().sum()
        return loss + self.orthogonality * (overlaps * earlier).sum()

    def step_inputs(self, client: Client) -> Tensors:
        prototypes = client.weights[str(client.layout.head)]
        return {"sums": torch.zeros_like(prototypes), "rows": torch.zeros_like(prototypes[:, 0])}

    def after_step(self, step: Step, gradients: Tensors, moved: Tensors) -> Tensors:
        members = one_hot(step.outputs, step.y).T * (step.share > 0)
        totals = {
            "sums": step.inputs["sums"] + members @ step.kept["features"],
            "rows": step.inputs["rows"] + members.sum(1),
        }
        slowed = {
            name: step.weights[name].lerp(moved[name], self.adapter_rate)
            for name in gradients
            if name in step.net.layout.added
        }
        return totals | slowed

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        sums = inputs["sums"]
        rows = inputs["rows"]
        present = rows.nonzero().flatten().tolist()
        return client.remember(means={str(label): sums[label] / rows[label] for label in present})

    def reply(self, client: Client) -> tuple[Client, Payload]:
        return client.remember(means={}), {WEIGHTS: client.shared, MEANS: client.state[MEANS]}

    # The server

    def fault(self, server: Server, payload: Payload) -> str | None:
        prototypes = server.weights[str(server.model_layout.head)]
        means = payload.get(MEANS, {})
        wanted = {str(n): prototype for n, prototype in enumerate(prototypes) if str(n) in means}
        if found := mismatch(means, wanted):
            return f"in its '{MEANS}', {found}"
        return super().fault(server, payload)

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        head = str(server.model_layout.head)
        mean = average(server, updates, [update.examples for update in updates])
        sent = [dense(update.payload, MEANS) for update in updates]
        for label in {label for upload in sent for label in upload}:
            prototypes = torch.stack([update.weights[head][int(label)] for update in updates])
            means = torch.stack([upload[label] for upload in sent if label in upload])
            distances = (prototypes[:, None] - means).norm(dim=2).sum(1)
            closeness = 1 / distances.clamp_min(1e-12)
            closeness -= closeness.min()
            closeness /= closeness.max().clamp_min(torch.finfo(closeness.dtype).tiny)
            mean[head][int(label)] = (closeness / self.temperature).softmax(0) @ prototypes
        return server.with_weights(mean)
