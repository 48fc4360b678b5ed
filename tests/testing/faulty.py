"""Parts with one fault each, and a sound codec and sampler."""

import numpy as np
import torch
from pydantic import PrivateAttr

from fedcl.extend import Codec, FedAvg, Learner, Penalty, Sampler


class Idle(Learner):
    pass


class Uphill(Learner):
    def loss(self, step):
        return -step.loss


class CountsPadding(Learner):
    def loss(self, step):
        return step.loss + step.net.eval()(step.weights, step.x).square().mean()


class CountsPaddingSlightly(Learner):
    def loss(self, step):
        return step.loss + 1e-5 * step.net.eval()(step.weights, step.x).square().mean()


class Unseeded(Learner):
    def learning_rate(self, client, lr):
        return lr * (1 + torch.rand(()).item())


class KeepsToItself(FedAvg):
    _merges: int = PrivateAttr(0)

    def merge(self, server, updates):
        self._merges += 1
        return super().merge(server, updates[: self._merges])


class PredictsFromMemory(Learner):
    """Its `predict` needs something that is not among the weights."""

    _trained: list = PrivateAttr(default_factory=list)

    def end_round(self, client, inputs):
        self._trained.append(client.layout)
        return client

    def predict(self, net, weights, x):
        return net(weights, x) * (1 if net.layout in self._trained else -1)


class KeepsASet(Learner):
    def end_task(self, client):
        return client.remember(seen={client.position})


class Overwrites(FedAvg):
    def merge(self, server, updates):
        for name, value in super().merge(server, updates).weights.items():
            server.weights[name].copy_(value)
        return server


class Appends(Learner):
    def end_task(self, client):
        positions = client.state.get("positions", [])
        positions.append(client.position)
        return client.remember(positions=positions)


class NeverOff(Learner):
    strength: float = 1.0

    def penalty(self, client):
        return Penalty.quadratic(self.strength + 0.1, client.shared_parameters(client.received))


class Half(Codec):
    def encode(self, values, rng):
        return (values.half(),)

    def decode(self, arrays, count):
        if len(arrays) != 1 or arrays[0].shape != (count,):
            raise ValueError(f"expected {count} values")
        return arrays[0]


class HidesNaN(Half):
    def encode(self, values, rng):
        return super().encode(values.nan_to_num(), rng)


class Trusting(Half):
    def decode(self, arrays, count):
        return arrays[0]


class Dithers(Half):
    def encode(self, values, rng):
        return super().encode(values + torch.rand_like(values) / 10, rng)


class Forgets(Half):
    def encode(self, values, rng):
        return super().encode(values * 0, rng)


class Largest(Sampler):
    def choose(self, candidates, count, draw):
        return candidates.clients[np.argsort(-candidates.rows, kind="stable")[:count]]


class Places(Sampler):
    def choose(self, candidates, count, draw):
        return np.argsort(-candidates.rows)[:count]


class Repeats(Sampler):
    def choose(self, candidates, count, draw):
        return np.repeat(candidates.clients[0], count)


class Shuffles(Sampler):
    def choose(self, candidates, count, draw):
        draw.shuffle(candidates.clients)
        return candidates.clients[:count]
