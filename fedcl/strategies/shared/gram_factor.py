"""How a Gram matrix of few rows travels under `compression.bits`: as F, where G = F^T F.

F is worked out from G alone, so it tells the server no more of the rows than G does.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedcl.network import Payload
from fedcl.network.bits.approximation import Rounded
from fedcl.network.bits.forms import Allowance, Form, Significant, Slot
from fedcl.network.entropy import Reader, Writer
from fedcl.network.factors import leading_factors
from fedcl.strategies.shared import triangle

_WHOLE = Significant(16)
"""For a matrix of high rank. It is to be inverted, so it needs more precision than most."""
_LEVELS_OF_A_USUAL_VALUE = 4
"""However small the budget, the step is at most a usual value of the factor over this."""


@dataclass(frozen=True)
class GramFactor(Form):
    """The form of the triangle of a Gram matrix with this `side`."""

    side: int

    @property
    def most_values(self) -> int:  # type: ignore[override]
        return triangle.triangle_size(self.side)

    def takes(self, slot: Slot) -> bool:
        return slot.shape == (self.most_values,) and not slot.is_sparse

    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> None:
        for gram in values:
            lengths = gram[triangle.diagonal(gram)].clamp_min(0).sqrt().cpu()
            factor = triangle.thin_factor(gram, most_rank=self.side // 2)
            out.flag(factor is not None)
            if factor is None:
                _WHOLE.write_one(out, gram, allowance.rate)
                continue
            # Features may differ in scale, so each column is sent in a unit of its own.
            exponents = torch.frexp(lengths).exponent.clamp(-60, 60)
            scaled = torch.ldexp(factor, -exponents)
            rotated = leading_factors(scaled, len(scaled), allowance.rng).right.numpy()
            usual = float(np.median(np.sqrt(np.square(rotated).mean(1))))
            # A value that is twice as finely rounded takes one bit more. At one level it takes two.
            levels = 2 ** min(allowance.bits / len(values) / rotated.size - 2.4, 12)
            step = usual / max(levels, _LEVELS_OF_A_USUAL_VALUE)
            out.symbols(exponents.numpy() + 60)
            out.number(len(rotated) - 1, self.side // 2)
            Rounded.of(rotated, step, float(np.abs(rotated).max())).write(out)

    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        if not source.flag():
            return _WHOLE.read(source, slot, beside)
        exponents = torch.from_numpy(source.symbols(self.side)) - 60
        rank = source.number(self.side // 2) + 1
        rounded = Rounded.read(source, (rank, self.side))
        # Each product is a whole number times a power of two, so no sum of them is rounded.
        factor = torch.from_numpy(np.ldexp(rounded.levels.astype(np.float64), exponents.numpy()))
        gram = torch.zeros(self.most_values, dtype=torch.float64)
        triangle.add_gram(gram, factor)
        return gram.mul_(rounded.scale * rounded.scale).to(slot.dtype)
