"""The sum of a batch's per-example gradients, each clipped, for a whole cohort at once.

A dense layer's gradient for one row is the outer product of its delta and its input, so its norm
is the product of theirs, and the clipped sum is one matrix product. A convolution's is a product
of its delta and its input's patches. For any other layer each row runs as a client of its own.

A group's gradient is the mean of its rows'. For a dense layer its squared norm is a sum over pairs
of rows, of their deltas' product times their inputs'.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn import functional

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.data import Indices
from fedcl.training.convolution import ConvolutionTap
from fedcl.training.forward_context import Tap

_FAST_WIDTH = 16
"""Products of matrices are several times as fast for a multiple of so many rows."""
_ROUNDING = 64
"""In units of the last digit, how far off a product of two rows' gradients is taken to be."""


class RowGroups:
    """Where the groups of each client lie among so many `rows`, given their `sizes` in order."""

    def __init__(self, sizes: Indices, rows: int, device: torch.device) -> None:
        most = max(sizes.max(), 1)
        along = np.arange(
            most if most <= _FAST_WIDTH // 2 else -(-most // _FAST_WIDTH) * _FAST_WIDTH
        )
        is_member = along < sizes[..., None]
        # A group is padded with its own first row, so that no other group's NaN can reach it.
        starts = np.minimum(sizes.cumsum(1) - sizes, rows - 1)
        starts += rows * np.arange(len(sizes))[:, None]
        members = starts[..., None] + along * is_member
        of_row = np.full(len(sizes) * rows, sizes.size)
        of_row[members[is_member]] = np.repeat(np.arange(sizes.size), sizes.ravel())
        self.members = torch.from_numpy(members.reshape(sizes.size, -1)).to(device)
        """By group, the numbers of its rows, counted through all clients."""
        self.weights = torch.from_numpy(is_member / np.maximum(sizes, 1)[..., None]).to(device)
        """The share of each of the `members` in its group's mean."""
        self.of_row = torch.from_numpy(of_row.reshape(len(sizes), rows)).to(device)
        """By client and row, its group. Padding has the number after the last."""

    def gathered(self, by_row: Tensor) -> Tensor:
        """Values by client and row, as values by group and member."""
        members = self.members
        return by_row.flatten(0, 1).index_select(0, members.flatten()).view(*members.shape, -1)

    def means(self, by_row: Tensor) -> Tensor:
        """Values by client and row, as their means by client and group."""
        shares = self.weights[..., :1].to(by_row.dtype)
        sums = by_row.new_zeros(len(self.members) + 1, by_row.shape[2])
        sums.index_add_(0, self.of_row.flatten(), by_row.flatten(0, 1))
        return sums[:-1].view(*shares.shape[:2], -1).mul_(shares)

    def square(self, products: Tensor) -> Tensor:
        """The squared norm of each group's mean, given the products of its members' vectors."""
        weights = self.weights.flatten(0, 1).to(products.dtype)
        squares = (weights[:, None] @ products @ weights[..., None]).flatten().clamp_min(0)
        # Rows that cancel each other leave an error of their own size, which must be clipped too.
        longest = products.diagonal(0, 1, 2).amax(1)
        return squares + _ROUNDING * torch.finfo(products.dtype).eps * longest

    def shares(self, by_group: Tensor) -> Tensor:
        """A value by client and group, divided among the group's rows. Padding gets 0."""
        each = by_group * self.weights[..., 0].to(by_group.dtype)
        return functional.pad(each.flatten(), (0, 1))[self.of_row]


@dataclass
class RowGradients:
    """The gradients of single rows. Every tensor begins with the axes (clients, rows)."""

    whole: Tensors = field(default_factory=dict)
    factors: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    """For a gradient that is an outer product, its deltas and its inputs."""

    def add_taps(
        self, taps: Sequence[Tap], deltas: Sequence[Tensor | None], grid: torch.Size
    ) -> None:
        """Take in the gradients of tapped layers. A layer may have run more than once."""
        uses = Counter(tap.weight for tap in taps)
        for tap, delta in zip(taps, deltas, strict=True):
            if delta is None:
                continue
            weight: Tensor | None
            if isinstance(tap, ConvolutionTap):
                weight, bias = (tensor.unflatten(0, grid) for tensor in tap.row_gradients(delta))
            else:
                row_deltas, x = (
                    tensor.reshape(*grid, -1, tensor.shape[-1]) for tensor in (delta, tap.inputs)
                )
                is_outer = row_deltas.shape[2] == 1 and uses[tap.weight] == 1
                if is_outer:
                    self.factors[tap.weight] = row_deltas.squeeze(2), x.squeeze(2)
                weight = None if is_outer else row_deltas.mT @ x
                bias = row_deltas.sum(2)
            for name, found in ((tap.weight, weight), (tap.bias, bias)):
                if name is not None and found is not None:
                    self.whole[name] = self.whole[name] + found if name in self.whole else found

    def add_clipped(self, total: Tensors, real: Tensor, most: float) -> None:
        """Add the gradients of the `real` rows to each client's `total`, each clipped to `most`.

        A row whose gradient is not finite adds nothing, because a NaN would give that row away.
        """
        if not (self.factors or self.whole.keys() & total):
            return
        norm = self.norms(total)
        finite = norm.isfinite()
        scale = torch.where(real & finite, (most / (norm + 1e-6)).clamp_max(1), 0)
        self.add_scaled(total, scale, finite)

    def add_clipped_groups(self, total: Tensors, groups: RowGroups, most: float) -> None:
        """As `add_clipped`, for the mean gradient of each group."""
        whole = {name: groups.means(gradient) for name, gradient in self._flat(total).items()}
        squares = [vector_norm(means, dim=2).flatten().square() for means in whole.values()]
        for deltas, x in self.factors.values():
            squares.append(
                groups.square(_products(groups.gathered(deltas)) * _products(groups.gathered(x)))
            )
        if not squares:
            return
        norm = torch.stack(squares).sum(0).sqrt().view(groups.weights.shape[:2])
        finite = norm.isfinite()
        scale = torch.where(finite, (most / (norm + 1e-6)).clamp_max(1), 0)
        RowGradients(whole).add_scaled(total, scale, finite)
        RowGradients(factors=self.factors).add_scaled(total, groups.shares(scale), finite)

    def norms(self, trained: Tensors) -> Tensor:
        """The norm of each row's gradient in the `trained` tensors."""
        norms = [vector_norm(gradient, dim=2) for gradient in self._flat(trained).values()]
        for deltas, x in self.factors.values():
            norms.append(vector_norm(deltas, dim=2) * vector_norm(x, dim=2))
        joint: Tensor = vector_norm(torch.stack(norms), dim=0)
        return joint

    def add_scaled(self, total: Tensors, scale: Tensor, finite: Tensor) -> None:
        """Add each row's gradient times its `scale`. That is 0 for a row that is not `finite`."""
        whole = self._flat(total)
        factors = self.factors
        if not finite.all():
            whole, factors = map_tensors(
                lambda tensor: tensor.nan_to_num(0, 0, 0), (whole, factors)
            )
        for name, gradient in whole.items():
            total[name].view(len(gradient), 1, -1).baddbmm_(scale[:, None], gradient)
        for name, (deltas, x) in factors.items():
            total[name].baddbmm_((deltas * scale[..., None]).mT, x)

    def _flat(self, trained: Tensors) -> Tensors:
        return {name: values.flatten(2) for name, values in self.whole.items() if name in trained}


def _products(vectors: Tensor) -> Tensor:
    return vectors @ vectors.mT
