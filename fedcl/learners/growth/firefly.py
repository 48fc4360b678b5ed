"""Firefly neural architecture descent (Wu et al. 2020). A trial network has every unit split, and
further new units, each with a gate g_i:

    (sigma((w_i + g_i d_i) x) + sigma((w_i - g_i d_i) x)) / 2        g_i a_i sigma(u_i x)

The d, a and u are trained with all gates at 1, within a small norm. The changes that are kept are
those with the lowest dL / dg_i, averaged along the way from gates of 0 to gates of 1.
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import PooledGrowth, lowest
from fedcl.learners.growth.chain import Chain, affine, with_ones
from fedcl.methods import Client, Sample
from fedcl.methods.eager import gradient
from fedcl.methods.fitting import fit

POINTS = 3
"""How many values of the gates the gradient is averaged over."""


class Firefly(PooledGrowth):
    """Grows on a schedule, by the splits and new units that lower the loss most in a trial."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    step: PositiveFloat = 0.5
    """The largest norm of a split's offset and of a new unit's outgoing weights (epsilon in the
    paper). Raise it so that what is added counts sooner."""
    candidates: NonNegativeInt = 16
    """How many new units each layer tries, beside its splits. At 0 it only splits."""
    steps: PositiveInt = 50
    """The steps of Adam that train the trial network. More give better units, and take longer."""
    lr: PositiveFloat = 0.02
    """The learning rate of those steps."""
    examples: PositiveInt = 2048
    """How many of the task's rows the trial uses. Lower it to save time."""

    def grow(self, client: Client, count: int) -> Tensors:
        chain = self.chain(client.layout)
        weights = client.weights
        rows = client.examples(self.examples)
        changes = self.train_changes(client, rows)
        rooms = {layer: self.room(client, layer) for layer in chain.hidden}
        chosen = lowest(gate_gradients(chain, weights, changes, rows), count, rooms)
        return apply_changes(chain, weights, changes, chosen)

    def train_changes(self, client: Client, rows: Sample) -> Tensors:
        """For each hidden layer, the `.offset` of each split, and the `.incoming` and `.outgoing`
        weights of each new unit. All have a row for each unit."""
        chain = self.chain(client.layout)
        weights = client.weights
        draw = client.generator("trial")
        start = {}
        gates = {}
        for layer in chain.hidden:
            kernel = weights[f"{layer}.weight"]
            readers = weights[f"{chain.after(layer)}.weight"]
            shapes = {
                "offset": (len(kernel), kernel.shape[1] + 1),
                "incoming": (self.candidates, kernel.shape[1] + 1),
                "outgoing": (self.candidates, len(readers)),
            }
            for part, shape in shapes.items():
                drawn = draw.normal(0, 0.5 * shape[1] ** -0.5, shape)
                start[f"{layer}.{part}"] = torch.from_numpy(drawn).to(kernel)
            gates[layer] = kernel.new_ones(len(kernel) + self.candidates)

        def bounded(changes: Tensors) -> Tensors:
            unit = {
                name: t / t.norm(dim=1, keepdim=True).clamp_min(1) for name, t in changes.items()
            }
            return {n: t if n.endswith(".incoming") else self.step * t for n, t in unit.items()}

        def loss(changes: Tensors, batch: Sample) -> Tensor:
            return trial_loss(chain, weights, bounded(changes), gates, batch)

        return bounded(fit(start, loss, rows.batches(128, self.steps, draw), self.lr))


def trial_loss(
    chain: Chain, weights: Tensors, changes: Tensors, gates: Tensors, rows: Sample
) -> Tensor:
    """The trial network's mean loss. A layer's `gates` are its splits', and then its new units'."""
    h = rows.x.flatten(1)
    z = affine(weights, chain.layers[0], h)
    for layer in chain.hidden:
        x = with_ones(h)
        width = z.shape[1]
        apart = gates[layer][:width] * functional.linear(x, changes[f"{layer}.offset"])
        new = gates[layer][width:] * functional.linear(x, changes[f"{layer}.incoming"]).relu()
        h = ((z + apart).relu() + (z - apart).relu()) / 2
        z = affine(weights, chain.after(layer), h) + new @ changes[f"{layer}.outgoing"]
    return chain.objective.losses(z + rows.closed, rows.x, rows.y).mean()


def gate_gradients(chain: Chain, weights: Tensors, changes: Tensors, rows: Sample) -> Tensors:
    """By layer, each change's share in the trial network's change of loss."""
    total = {
        layer: rows.x.new_zeros(len(changes[f"{layer}.offset"]) + len(changes[f"{layer}.incoming"]))
        for layer in chain.hidden
    }
    for point in range(POINTS):
        gates = {layer: torch.full_like(t, (point + 0.5) / POINTS) for layer, t in total.items()}
        found = gradient(lambda at: trial_loss(chain, weights, changes, at, rows), gates)
        total = {layer: t + found[layer] / POINTS for layer, t in total.items()}
    return total


def apply_changes(chain: Chain, weights: Tensors, changes: Tensors, chosen: Tensors) -> Tensors:
    """`weights` with the `chosen` changes of each layer, numbered as the gates are."""
    parents = chosen[chain.hidden[-1]][:0]
    added = 0
    for layer in reversed(chain.hidden):  # so that a layer's inputs are still those of the trial
        offsets = changes[f"{layer}.offset"]
        picked = chosen[layer]
        splits = picked[picked < len(offsets)]
        new = picked[picked >= len(offsets)] - len(offsets)
        incoming = changes[f"{layer}.incoming"][new]
        outgoing = changes[f"{layer}.outgoing"][new].T
        # In the layer above, both halves of a split read these units, and new units do not.
        outgoing = functional.pad(torch.cat([outgoing, outgoing[parents]]), (0, 0, 0, added))
        weights = chain.split(weights, layer, splits, offsets[splits])
        units = {"weight": incoming[:, :-1], "bias": incoming[:, -1]}
        weights = chain.widen(weights, layer, units, outgoing)
        parents = splits
        added = len(new)
    return weights
