"""The sum of a batch's per-example gradients, each clipped, for a whole cohort at once.

A dense layer's gradient for one row is the outer product of its delta and its input, so its norm
is the product of theirs, and the clipped sum is one matrix product. A convolution's is a product
of its delta and its input's patches. For any other layer each row runs as a client of its own.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.linalg import vector_norm

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.training.convolution import ConvolutionTap
from fedcl.training.forward_context import Tap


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
        whole = {
            name: gradient.flatten(2) for name, gradient in self.whole.items() if name in total
        }
        factors = self.factors
        norms = [vector_norm(gradient, dim=2) for gradient in whole.values()]
        norms += [
            vector_norm(deltas, dim=2) * vector_norm(x, dim=2) for deltas, x in factors.values()
        ]
        if not norms:
            return
        norm = vector_norm(torch.stack(norms), dim=0)
        finite = norm.isfinite()
        scale = torch.where(real & finite, (most / (norm + 1e-6)).clamp_max(1), 0)
        if not finite.all():
            whole, factors = map_tensors(
                lambda tensor: tensor.nan_to_num(0, 0, 0), (whole, factors)
            )
        for name, gradient in whole.items():
            total[name].view(len(gradient), 1, -1).baddbmm_(scale[:, None], gradient)
        for name, (deltas, x) in factors.items():
            total[name].baddbmm_((deltas * scale[..., None]).mT, x)
