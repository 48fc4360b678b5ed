"""DP-FedAvg (McMahan et al. 2018): x += (sum of clipped updates + noise) / expected clients."""

from dataclasses import replace

import numpy as np
import torch
from torch.linalg import vector_norm

from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.methods import BaseStrategy, Server, Update
from fedcl.methods.aggregation import Aggregator
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.protection import Draw, Payments, Protection, Sender
from fedcl.schedule import RoundRules


def protection(mechanism: Mechanism) -> Protection:
    """Each client is drawn independently and clips its change. The server adds the noise."""

    def rules(usual: RoundRules, round: int, payments: Payments) -> RoundRules:
        if not payments.pay_for_merge(round):
            return replace(usual, slots=0)
        # The merge is made whoever answers, or it would tell that no one did.
        return replace(usual, slots=mechanism.clients, goal=mechanism.clients, quorum=0)

    def sampler(draw: Draw, payments: Payments) -> Indices:
        random = mechanism.randomness("sampling", draw.round)
        drawn = random.poisson_sample(mechanism.clients, mechanism.sampling_rate)
        return np.intersect1d(drawn, draw.online, assume_unique=True)

    def clip(upload: Payload, sender: Sender) -> Payload:
        start = sender.start
        buffers = sender.layout.buffers
        weights = dense(upload, WEIGHTS)
        trained = {name: value for name, value in weights.items() if name not in buffers}
        change = clipped_change(trained, start, mechanism.clip)
        moved = {name: start[name] + value for name, value in change.items()}
        return {WEIGHTS: {name: moved.get(name, start[name]) for name in weights}}

    def aggregator(strategy: BaseStrategy, server: Server, payments: Payments) -> Aggregator:
        return NoisyAverage(strategy, server, mechanism, payments)

    return Protection(
        rules=rules,
        sampler=sampler,
        upload_steps=(clip,),
        longest_change=2 * mechanism.clip,  # A codec may lengthen a clipped change.
        aggregator=aggregator,
    )


def clipped_change(weights: Tensors, start: Tensors, most: float) -> Tensors:
    """`weights - start`, scaled down to the norm `most`. It is 0 if that norm is not finite."""
    change = {name: value - start[name] for name, value in weights.items()}
    norms = [vector_norm(tensor, dtype=torch.float64) for tensor in change.values()]
    scale = (most / vector_norm(torch.stack(norms))).clamp_max(1).nan_to_num(0)
    return {name: tensor.mul_(scale).nan_to_num_(0) for name, tensor in change.items()}


class NoisyAverage(Aggregator):
    """Merges whatever came with equal weights and noise, even if nothing did."""

    def __init__(
        self, strategy: BaseStrategy, server: Server, mechanism: Mechanism, payments: Payments
    ) -> None:
        super().__init__(strategy, server)
        self._payments = payments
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
        return self._server.with_weights(self._payments.merge_once(self._noisy_step))

    def _noisy_step(self) -> Tensors:
        mechanism = self._mechanism
        server = self._server
        moved = {}
        random = mechanism.randomness("merge", server.round)
        for name, total in self._sum.items():
            random.add_noise(total, mechanism.deviation)
            moved[name] = server.weights[name].add(total, alpha=1 / mechanism.divisor)
        return moved
