"""FedNCM (Legate et al. 2023): the nearest class mean, by cosine, on frozen features.

W_c = mu_c / |mu_c|,  where mu_c is the mean feature of class c over all clients and tasks
"""

from typing import ClassVar

from torch.nn.functional import normalize

from fedcl.core.tensors import Tensors
from fedcl.methods import Layout
from fedcl.strategies.shared.closed_form import SUMS, ClosedFormHead, head_names


class FedNCM(ClosedFormHead):
    """Clients send each class's mean feature once, and a row gets the class of the nearest mean."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)

    def head(self, layout: Layout, totals: Tensors) -> Tensors:
        directions = normalize(totals[SUMS], dim=1)
        bias = directions.new_zeros(len(directions))
        return dict(zip(head_names(layout), (directions, bias), strict=False))
