"""Splitting steepest descent (Wu et al. 2019). A unit with the weights w becomes two, with
w + e v and w - e v and half of its outgoing weights each. The loss changes by (e^2 / 2) v^T S v:

    S = E[(dL / dh) sigma''(z) x x^T]

So the units whose S has the lowest eigenvalue are split, along that eigenvector.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import PooledGrowth, lowest
from fedcl.learners.growth.chain import Chain, with_ones
from fedcl.methods import Client, Sample

SHARPNESS = 3.0
"""ReLU has no second derivative. As in the authors' code, that of a softplus stands in for it."""


class Splitting(PooledGrowth):
    """Grows on a schedule, by splitting the units whose split lowers the loss fastest."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    step: PositiveFloat = 0.5
    """How far each half of a unit moves from the whole (epsilon in the paper). Raise it so that the
    halves part sooner; too much raises the loss."""
    examples: PositiveInt = 512
    """How many of the task's rows the splits are chosen on. More give better ones, and take
    longer."""

    def grow(self, client: Client, count: int) -> Tensors:
        chain = self.chain(client.layout)
        weights = client.weights
        found = splitting_matrices(chain, weights, client.examples(self.examples))
        rooms = {layer: self.room(client, layer) for layer in chain.hidden}
        chosen = lowest({layer: found[layer].indices() for layer in chain.hidden}, count, rooms)
        for layer in reversed(chain.hidden):  # so that a layer's inputs are still those of v
            units = chosen[layer]
            weights = chain.split(weights, layer, units, self.step * found[layer].directions(units))
        return weights


@dataclass(frozen=True)
class SplittingMatrices:
    """The S of each unit of a layer, in the span of the rows. That holds all of S, and is smaller
    than a wide layer's inputs."""

    basis: Tensor
    x: Tensor
    """The rows' inputs in that basis, one to a column."""
    shares: Tensor
    """By row and unit, the weight of x x^T in S."""

    def indices(self) -> Tensor:
        """The lowest eigenvalue of each unit's S."""
        units = range(self.shares.shape[1])
        return torch.stack([torch.linalg.eigvalsh(self._of(unit))[0] for unit in units])

    def directions(self, units: Tensor) -> Tensor:
        """Its eigenvector for these units. That takes far longer to find than the value."""
        directions = self.basis.new_empty(len(units), len(self.basis))
        for place, unit in enumerate(units.tolist()):
            directions[place] = self.basis @ torch.linalg.eigh(self._of(unit)).eigenvectors[:, 0]
        # Both signs give the same two units. Fixing one keeps their order the same everywhere.
        largest = directions.gather(1, directions.abs().argmax(1, keepdim=True))
        return directions * largest.sign()

    def _of(self, unit: int) -> Tensor:
        return (self.x * self.shares[:, unit]) @ self.x.T


def splitting_matrices(
    chain: Chain, weights: Tensors, rows: Sample
) -> dict[str, SplittingMatrices]:
    """The splitting matrices of each hidden layer, on these rows."""
    inputs, gradients = chain.backward(weights, rows)
    sums = chain.run(weights, rows.x)[1]
    found = {}
    for layer in chain.hidden:
        above = chain.after(layer)
        slope = (SHARPNESS * sums[layer]).sigmoid()
        by_output = gradients[above] @ weights[f"{above}.weight"]
        shares = by_output * SHARPNESS * slope * (1 - slope) / len(rows)
        shares = shares.nan_to_num(nan=0, posinf=0, neginf=0)
        basis, x = torch.linalg.qr(with_ones(inputs[layer]).nan_to_num(nan=0, posinf=0, neginf=0).T)
        found[layer] = SplittingMatrices(basis, x, shares)
    return found
