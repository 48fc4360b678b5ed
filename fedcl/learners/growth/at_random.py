"""Growth without a choice: the control for the learners that choose where and how to grow."""

from typing import ClassVar, Literal

import torch
from pydantic import PositiveFloat
from torch.nn import functional

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import PooledGrowth, lowest
from fedcl.learners.growth.chain import random_units
from fedcl.methods import Client


class RandomGrowth(PooledGrowth):
    """Grows on a schedule, in places and directions that are drawn at random."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    by: Literal["splitting", "adding"] = "splitting"
    """Whether random units are split, or new ones are added with random incoming weights and no
    outgoing ones."""
    step: PositiveFloat = 0.5
    """How far each half of a split unit moves from the whole."""

    def grow(self, client: Client, count: int) -> Tensors:
        chain = self.chain(client.layout)
        weights = client.weights
        draw = client.generator("growth")
        kernels = {layer: weights[f"{layer}.weight"] for layer in chain.hidden}
        lots = {
            layer: -torch.from_numpy(draw.random(len(kernel))).to(kernel)
            for layer, kernel in kernels.items()
        }
        chosen = lowest(lots, count, {layer: self.room(client, layer) for layer in kernels})
        for layer in reversed(chain.hidden):
            units = chosen[layer]
            kernel = kernels[layer]
            if self.by == "adding":
                new = random_units(len(units), kernel.shape[1], draw, kernel)
                weights = chain.widen(weights, layer, new)
            else:
                drawn = torch.from_numpy(draw.normal(size=(len(units), kernel.shape[1] + 1)))
                offsets = self.step * functional.normalize(drawn.to(kernel))
                weights = chain.split(weights, layer, units, offsets)
        return weights
