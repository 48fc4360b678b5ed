"""DP-FedAvg (McMahan et al. 2018): x += (sum of clipped updates + noise) / expected clients."""

from collections.abc import Callable

import torch
from torch.linalg import vector_norm

from fedcl.core.tensors import Tensors
from fedcl.methods import BaseStrategy, Server, Update
from fedcl.methods.aggregation import Aggregator
from fedcl.privacy.mechanism import Mechanism


def clipped_change(weights: Tensors, start: Tensors, most: float) -> Tensors:
    """`weights - start`, scaled down to the norm `most`. It is 0 if that norm is not finite."""
    change = {name: value - start[name] for name, value in weights.items()}
    norms = [vector_norm(own, dtype=torch.float64) for own in change.values()]
    scale = (most / vector_norm(torch.stack(norms))).clamp_max(1).nan_to_num(0)
    return {name: own.mul_(scale).nan_to_num_(0) for name, own in change.items()}


class NoisyAverage(Aggregator):
    """Merges whatever came with equal weights and noise, even if nothing did.

    `release` is given the function that draws the noise, and returns the weights to publish.
    """

    def __init__(
        self,
        strategy: BaseStrategy,
        server: Server,
        mechanism: Mechanism,
        release: Callable[[Callable[[], Tensors]], Tensors],
    ) -> None:
        super().__init__(strategy, server)
        self._release = release
        self._mechanism = mechanism
        self._sum = {name: torch.zeros_like(t) for name, t in server.parameters.items()}

    def add(self, update: Update, lowest_awaited: float) -> None:
        """Add an update to the sum. It is clipped again, since a codec may have lengthened it."""
        weights = {name: update.weights[name] for name in self._sum}
        for name, change in clipped_change(weights, update.start, self._mechanism.clip).items():
            self._sum[name] += change

    def add_mean(self, mean: Tensors, weight: float, clients: int) -> None:
        """Add the mean of so many clients' updates, which they have clipped themselves."""
        for name, total in self._sum.items():
            total.add_(mean[name] - self._server.weights[name], alpha=clients)

    def merged(self) -> Server:
        """The server after its noisy step."""
        return self._server.with_weights(self._release(self._noisy_step))

    def _noisy_step(self) -> Tensors:
        mechanism = self._mechanism
        server = self._server
        moved = {}
        random = mechanism.randomness("merge", server.round)
        for name, total in self._sum.items():
            random.add_noise(total, mechanism.deviation)
            moved[name] = server.weights[name].add(total, alpha=1 / mechanism.divisor)
        return moved
