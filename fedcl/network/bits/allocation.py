"""Spends a budget of bits on some matrices where they remove the most error.

One number, the coarseness, sets every matrix's step. At a given step a matrix is rounded directly
or as factors, and keeps as many of those as are worth their bits. The coarseness is the least that
fits the budget. This is reverse water-filling, with the bits and errors estimated from each row's
mean magnitude.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedcl.network.bits.approximation import (
    MOST_RANK,
    Approximation,
    Factored,
    Floats,
    Rounded,
    to_levels,
)
from fedcl.network.entropy import LARGEST, geometric_bits
from fedcl.network.factors import largest_magnitude, leading_factors

_WORTH_OF_A_BIT = 0.14
"""The squared error that a bit must remove, in squared steps. A fine grid has 2 ln 2 / 12."""
_FAVOUR_SMALL = 0.15
"""A matrix's step goes with its number of values to this power. An error in a small layer matters
more, and costs less to avoid."""
_COARSENESS = np.geomspace(2**-12, 2**8, 41)
_LOG_COARSENESS = np.log(_COARSENESS)
_SLACK = 0.1
"""A budget counts as spent when this share of it is left, or so many bits for each value."""
_MOST_REFINEMENTS = 3
_SAMPLED_ROWS = 32
_LEAST_LOG_MAGNITUDE = -3.5
_TABLE_STEP = 0.04
_BITS_OF_A_FACTOR = 28
"""What a pair of factors costs beside its levels."""


def approximate(
    matrices: Sequence[Tensor], budget: float, rng: np.random.Generator
) -> list[Approximation]:
    """The best approximations that take at most `budget` bits together, or else the shortest.

    The matrices are finite and not all zero, and have no more rows than columns.
    """
    largest = max(matrix.numel() for matrix in matrices)
    rate = budget / sum(matrix.numel() for matrix in matrices)
    choices = [_Choices(matrix, rate, largest, rng) for matrix in matrices]
    expected = sum(choice.bits for choice in choices)
    enough = budget * (1 - _SLACK / max(1, rate))
    aim = (budget + enough) / 2
    too_fine = 0.0
    fitting = math.inf
    best: list[Approximation] | None = None
    tries = 0
    while best is None or tries <= _MOST_REFINEMENTS:
        coarseness = math.exp(np.interp(-aim, -expected, _LOG_COARSENESS))
        if best is None:
            coarseness = max(coarseness, too_fine * (1 + 0.01 * 2**tries))
        elif not too_fine < coarseness < fitting:
            coarseness = math.sqrt(max(too_fine, fitting / 2) * fitting)
        found = [choice.at(coarseness) for choice in choices]
        bits = sum(approximation.bits for approximation in found)
        if bits <= budget or coarseness > _COARSENESS[-1]:
            best = found
            fitting = coarseness
            if bits >= enough or coarseness <= _COARSENESS[0]:
                break
        else:
            too_fine = coarseness
        aim *= (budget + enough) / 2 / bits
        tries += 1
    return best


class _Rows(NamedTuple):
    """For each coarseness and each of some rows, the bits and the share of the energy it keeps."""

    bits: Floats
    kept: Floats

    @classmethod
    def rounded(cls, magnitudes: Floats, length: int) -> "_Rows":
        """Of rows with these mean `magnitudes`, in steps at a coarseness of 1."""
        places = np.log(magnitudes + 1e-12) - _LOG_COARSENESS[:, None] - _LEAST_LOG_MAGNITUDE
        nearest = (places / _TABLE_STEP + 0.5).astype(np.intp)
        bits, kept = _rounding_table()
        return cls(length * bits.take(nearest, mode="clip"), kept.take(nearest, mode="clip"))


class _Choices:
    """The ways to send one matrix. For each coarseness, `bits` has what the better way takes."""

    def __init__(self, matrix: Tensor, rate: float, largest: int, rng: np.random.Generator) -> None:
        rows, columns = matrix.shape
        self._values = matrix.numpy(force=True)
        self._peak = largest_magnitude(matrix)
        scaled = matrix / self._peak
        favour = (matrix.numel() / largest) ** _FAVOUR_SMALL
        unit = float(scaled.norm()) / math.sqrt(matrix.numel()) * favour
        self._step = unit * self._peak
        """Its step at a coarseness of 1."""
        price = _WORTH_OF_A_BIT * _COARSENESS**2

        sample = scaled[:: -(-rows // _SAMPLED_ROWS)].numpy(force=True) / unit
        direct = _Rows.rounded(np.abs(sample).mean(1), columns)
        energies = np.einsum("ij,ij->i", sample, sample) + 1e-12
        self.bits: Floats = direct.bits.mean(1) * rows
        energy_kept = direct.kept @ (energies / energies.sum()) * matrix.numel() / favour**2
        self._ranks = np.zeros(len(_COARSENESS))
        self._advantages = np.full(len(_COARSENESS), -1.0)
        """How much more the best factors gain than direct rounding does."""
        if rows == 1:
            return

        # A factor's value is seldom worth less than 1.6 bits.
        affordable = rate * matrix.numel() / (1.6 * (rows + columns)) / favour
        rank = min(rows, MOST_RANK, math.ceil(affordable) + 2)
        left, right = (part.numpy(force=True) for part in leading_factors(scaled, rank, rng))
        self._left = left
        self._right = right
        strengths = np.linalg.norm(right, axis=1) / unit
        lefts = _Rows.rounded(np.abs(left).mean(1) * strengths, rows)
        rights = _Rows.rounded(np.abs(right).mean(1) / unit, columns)
        factor_bits = (lefts.bits + rights.bits + _BITS_OF_A_FACTOR).cumsum(1)
        gains = (lefts.kept * rights.kept * strengths**2).cumsum(1) - price[:, None] * factor_bits
        last = gains.argmax(1)
        each = np.arange(len(last))
        self._ranks = last + 1.0
        self._advantages = gains[each, last] - np.maximum(energy_kept - price * self.bits, 0)
        self.bits = np.where(self._advantages > 0, factor_bits[each, last], self.bits)

    def at(self, coarseness: float) -> Approximation:
        """The matrix, rounded in the better way."""
        step = coarseness * self._step
        place = math.log(coarseness)
        if np.interp(place, _LOG_COARSENESS, self._advantages) <= 0:
            return Rounded.of(self._values, step, self._peak)
        rank = round(float(np.interp(place, _LOG_COARSENESS, self._ranks)))
        return Factored.of(self._left[:rank], self._right[:rank], step / self._peak, self._peak)


@cache
def _rounding_table() -> tuple[Floats, Floats]:
    """The bits of a value and the share of the energy that rounding keeps, by the logarithm of the
    values' mean magnitude in steps. The values are taken to be logistically distributed."""
    shares = (np.arange(512) + 0.5) / 512
    sample = np.log((1 + shares) / (1 - shares))
    magnitudes = np.exp(np.arange(_LEAST_LOG_MAGNITUDE, math.log(LARGEST), _TABLE_STEP))
    values = magnitudes[:, None] * sample / sample.mean()
    levels = to_levels(values, 1)
    energies = np.square(levels).sum(1).clip(min=1) * np.square(values).sum(1)
    spreads = levels.mean(1) + 1e-12
    return geometric_bits(spreads, spreads), (levels * values).sum(1) ** 2 / energies
