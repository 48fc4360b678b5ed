"""Privacy for heads that are worked out from sums over rows: one noisy release for each task.

Each row's features h are scaled to length 1. A row then moves its class's sum by 1, and the upper
triangle of sum h h^T by at most 1. So each of these parts adds 1 to the squared sensitivity.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Passes
from fedcl.privacy.mechanism import Mechanism


@dataclass(frozen=True)
class NoisySums:
    """The Gaussian mechanism over an upload of so many `parts`."""

    mechanism: Mechanism
    parts: int

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on each entry of one upload."""
        return self.mechanism.noise_multiplier * math.sqrt(self.parts)

    def features(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        """What the model's head reads. A user's model may mix rows, so it is shown each alone."""
        if not net.layout.model.custom:
            return net.features(weights, x)[1]

        def of_one_row(row: Tensor) -> Tensor:
            return net.features(weights, row[None])[1][0]

        if net.guarded:
            return torch.stack([of_one_row(row) for row in x])
        features: Tensor = torch.func.vmap(of_one_row)(x)
        return features

    def bounded(self, features: Tensor) -> Tensor:
        """Each row at length 1. One that is not finite is 0, as a NaN would give it away."""
        unit: Tensor = features / features.norm(dim=1, keepdim=True).clamp_min(1e-12)
        return unit.where(unit.isfinite().all(1, keepdim=True), 0)

    def add_to(self, sums: Sequence[Tensor], client: Client) -> None:
        """Add the noise of the client's current task to its sums, in place."""
        task = self.mechanism.task(client.id, client.position)
        for number, total in enumerate(sums):
            random = self.mechanism.randomness("sums", client.id, task, number)
            random.add_noise(total, self.deviation)

    def largest_eigenvalue(self, side: int, uploads: float) -> float:
        """A bound on the noise in a symmetric matrix that is the sum of so many uploads.

        By Wigner's law it is near 2 sqrt(side) deviations, and it all but never passes that by 6.
        """
        return (2 * math.sqrt(side) + 6) * self.deviation * math.sqrt(uploads)


class ReleasesSums:
    """A strategy whose clients upload nothing but sums over their rows, once for each task."""

    @abstractmethod
    def with_noise(self, mechanism: Mechanism) -> Self:
        """The same strategy, with uploads that are private for each row."""
