"""Privacy for heads that are worked out from sums over rows: one noisy release for each task.

Each row's features h are scaled to length 1. A row then moves its class's sum by 1, and the upper
triangle of sum h h^T by at most 1. So each of these parts adds 1 to the squared sensitivity.
A group's rows are weighted so that together they count as one.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Passes
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.shares import with_share_of_noise


@dataclass(frozen=True)
class NoisySums:
    """The Gaussian mechanism over an upload of so many `parts`."""

    mechanism: Mechanism
    parts: int

    @property
    def deviation(self) -> float:
        """The standard deviation of the noise on each entry of one upload."""
        mechanism = self.mechanism
        return mechanism.noise_multiplier * math.sqrt(self.parts / mechanism.exposure.honest_sites)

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

    def noisy(self, sums: Sequence[Tensor], client: Client) -> Sequence[Tensor]:
        """The sums of the client's current task with their noise. They may change in place."""
        mechanism = self.mechanism
        task = mechanism.task(client.id, client.position)
        if mechanism.is_distributed:
            random = mechanism.randomness("sums", client.id, task)
            return with_share_of_noise(mechanism, sums, math.sqrt(self.parts), random)
        for number, total in enumerate(sums):
            mechanism.randomness("sums", client.id, task, number).add_noise(total, self.deviation)
        return sums

    def largest_eigenvalue(self, side: int, uploads: float) -> float:
        """A bound on the noise in a symmetric matrix that is the sum of so many uploads.

        By Wigner's law it is near 2 sqrt(side) deviations, and it all but never passes that by 6.
        """
        return (2 * math.sqrt(side) + 6) * self.deviation * math.sqrt(uploads)


def row_weights(mechanism: Mechanism | None, client: Client) -> Tensor:
    """For each of `client.examples()`, its weight in a sum to which each unit adds at most 1."""
    context = client.context
    rows = context.rows(client.id, [client.position], "train")
    weights = np.ones(len(rows))
    if mechanism and mechanism.by_group:
        groups = context.groups_of(rows)
        _, of_row, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        weights = context.admitted(client.id, client.position, rows) / sizes[of_row]
    return torch.from_numpy(weights).to(context.layout.device, context.layout.dtype)


class ReleasesSums:
    """A strategy whose clients upload sums over their rows, and so must add noise themselves."""

    @property
    def sums_share(self) -> float:
        """If it also trains, the share of the budget that its sums take."""
        return 0.0

    @abstractmethod
    def with_noise(self, mechanism: Mechanism) -> Self:
        """The same strategy, with uploads that are private for each row or group."""
