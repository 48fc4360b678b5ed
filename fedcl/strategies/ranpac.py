"""RanPAC (McDonnell et al. 2023): ridge regression on a random projection of frozen features.

h = ReLU(f R), with R standard normal and the same for all;  W = (sum h h^T + ridge I)^-1 sum h y^T
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.methods import Layout, Passes
from fedcl.strategies.shared.closed_form import RidgeHead

PROJECTION = "ranpac.projection"
HEAD = "ranpac.head"


class RanPAC(RidgeHead):
    """Ridge regression on many random features, which makes classes easier to tell apart."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    common_model: ClassVar[bool] = True

    projection: NonNegativeInt = 10_000
    """How many random features there are (M in the paper), or 0 for the features as they are. An
    upload grows with the square of this: 200 MB for 10,000, and 8 MB for 2,000."""

    def width(self, layout: Layout) -> int:
        return self.projection or super().width(layout)

    def added_tensors(self, layout: Layout) -> Tensors:
        added = {HEAD: torch.zeros(layout.catalog.outputs, self.width(layout))}
        if self.projection:
            shape = super().width(layout), self.projection
            draws = generator(layout.seed, "projection").standard_normal(shape, "float32")
            added[PROJECTION] = torch.from_numpy(draws)
        return added

    def settled_tensors(self, layout: Layout) -> Mapping[str, int]:
        """Only its own head travels. The projection follows from the seed."""
        seeded = [PROJECTION] if self.projection else []
        return dict.fromkeys((*layout.trainable, *layout.buffers, *seeded), 0)

    def expand(self, weights: Tensors, features: Tensor) -> Tensor:
        return (features @ weights[PROJECTION]).relu() if self.projection else features

    def head(self, layout: Layout, totals: Tensors) -> Tensors:
        return {HEAD: self.regress(totals)}

    def predict(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        return self.expand(weights, net.features(weights, x)[1]) @ weights[HEAD].T
