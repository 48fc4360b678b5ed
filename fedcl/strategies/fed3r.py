"""Fed3R (Fani et al. 2024): ridge regression on frozen features, from the clients' sums.

h = [f, 1];  [W, b] = (sum h h^T + ridge I)^-1 sum h y^T;  each class is then divided by |W_c|
"""

from typing import ClassVar

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.methods import Layout, Training
from fedcl.strategies.shared.closed_form import RidgeHead, head_names


class Fed3R(RidgeHead):
    """Clients send their features' Gram matrix and class sums once, and the server solves."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)

    normalize: bool = True
    """Whether each class's weights are scaled to length 1, which evens out classes of unlike
    sizes. Turn it off for plain ridge regression, which is better with few features."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if len(set(head_names(layout)) & set(layout.trainable)) < 2:
            raise InputError(f"'{self.kind}' needs a last layer with a bias to set", "model")
        return notes

    def expand(self, weights: Tensors, features: Tensor) -> Tensor:
        return torch.nn.functional.pad(features, (0, 1), value=1)

    def width(self, layout: Layout) -> int:
        return super().width(layout) + 1

    def head(self, layout: Layout, totals: Tensors) -> Tensors:
        solution = self.regress(totals)
        if self.normalize:
            solution = solution / solution[:, :-1].norm(dim=1, keepdim=True).clamp_min(1e-30)
        return dict(zip(head_names(layout), (solution[:, :-1], solution[:, -1]), strict=True))
