"""GradMax (Evci et al. 2022). New units of layer l have no incoming weights, so they change no
output. Their gradient is W_new^T M, with

    M = E[(dL / dz_{l+1}) h_{l-1}^T]

and it is largest when their outgoing weights W_new are M's top left singular vectors.
"""

from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import ScheduledGrowth
from fedcl.learners.growth.chain import Chain, with_ones
from fedcl.methods import Client, Sample

NEW_UNIT_BIAS = 1e-12
"""A new unit's bias. The method needs a slope of 1 at 0, where torch's ReLU has none."""
_RANK = 1e-4
"""A singular value under this share of the largest is rounding."""


class GradMax(ScheduledGrowth):
    """Widens each hidden layer on a schedule, with units that start with the largest gradient."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    units: PositiveInt = 4
    """How many units each hidden layer gains at a time. Raise it to reach a large network
    sooner."""
    scale: PositiveFloat = 0.5
    """The norm of a new unit's outgoing weights, as a share of the mean in its layer. Raise it so
    that new units learn faster."""
    examples: PositiveInt = 128
    """How many of the task's rows the new units' gradient is estimated on. More give a better
    direction, and take longer."""

    def start_round(self, client: Client) -> Client:
        chain = self.chain(client.layout)
        initial = client.layout.initial()
        due = self.units_due(client)
        for layer in chain.hidden:
            gained = len(client.weights[f"{layer}.bias"]) - len(initial[f"{layer}.bias"])
            count = min(due - gained, self.room(client, layer))
            if count > 0 and len(rows := client.examples(self.examples)):
                client = client.with_weights(self.grow(chain, client.weights, layer, count, rows))
        return self.record(client)

    def grow(self, chain: Chain, weights: Tensors, layer: str, count: int, rows: Sample) -> Tensors:
        """Adds `count` units, or as many as M has directions for."""
        inputs, gradients = chain.backward(weights, rows)
        above = chain.after(layer)
        below = with_ones(inputs[layer])
        m = (gradients[above].T @ below / len(rows)).nan_to_num(nan=0, posinf=0, neginf=0)
        left, values, right = torch.linalg.svd(m, full_matrices=False)
        count = min(count, int((values > _RANK * values[0]).sum()))
        # Both signs maximise the gradient. With this one the first step activates the unit.
        signs = torch.where(right[:count] @ below.mean(0) > 0, -1, 1)
        norm = self.scale * weights[f"{above}.weight"].norm(dim=0).mean()
        units = {
            "weight": m.new_zeros(count, inputs[layer].shape[1]),
            "bias": m.new_full((count,), NEW_UNIT_BIAS),
        }
        return chain.widen(weights, layer, units, left[:, :count] * signs * norm)
