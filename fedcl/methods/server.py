"""What a strategy's server half sees, and the arithmetic that most of them share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.randomness import address, generator
from fedcl.core.tensors import Tensors, weighted_mean, weighted_sum
from fedcl.data import Streams
from fedcl.methods.fitting import Sample
from fedcl.methods.layout import Layout
from fedcl.methods.method import State, dense
from fedcl.methods.passes import Passes
from fedcl.network import WEIGHTS, Payload
from fedcl.training.single import functional_model


@dataclass(frozen=True)
class Server:
    """The server's side of a run. Hooks return a changed copy."""

    weights: Tensors
    """The global model's shared tensors."""
    clients: int
    """How many clients the federation has."""
    state: State = field(default_factory=dict)
    """The strategy's own memory."""
    round: int = 1
    """The round under way."""
    seed: int = 0
    concurrency: int | None = None
    """How many clients train at once under an asynchronous schedule. None under `sync`."""
    layout: Layout | None = None
    """None when a Flower app drives the strategy with a model that fedcl did not build."""
    met: tuple[int, ...] = ()
    """The tasks that the global model has been trained on before this round."""
    position: int = 0
    """The furthest place in its order of tasks that an unfinished client is at."""
    _streams: Streams | None = None

    def remember(self, **state: Any) -> "Server":
        return replace(self, state=self.state | state)

    def with_weights(self, weights: Tensors) -> "Server":
        return replace(self, weights=self.weights | weights)

    @property
    def parameters(self) -> Tensors:
        """The shared tensors that gradients move."""
        buffers = self.layout.buffers if self.layout else ()
        return {n: t for n, t in self.weights.items() if t.is_floating_point() and n not in buffers}

    def generator(self, purpose: str) -> np.random.Generator:
        """Random numbers addressed by the seed, `purpose` and the round."""
        return generator(self.seed, f"server {purpose}", self.round)

    def net(self, purpose: str = "") -> Passes:
        """The bare model in evaluation mode, with random numbers addressed as above."""
        key = address(self.seed, f"server passes {purpose}", self.round)
        return Passes.of(functional_model(self._built()), key)

    def outputs(self, tasks: Iterable[int]) -> Tensor:
        """Which of a classifier's outputs these tasks use, as a boolean mask."""
        layout = self._built()
        used = torch.zeros(layout.catalog.outputs, dtype=torch.bool)
        used[[output for task in tasks for output in layout.catalog.tasks[task].outputs]] = True
        return used.to(layout.device)

    def examples(self, tasks: Iterable[int]) -> Sample:
        """These tasks' rows of `data.server_fraction`, for a strategy that `needs_server_rows`."""
        layout, streams, tasks = self._built(), self._streams, sorted(tasks)
        if streams is None:
            raise InputError("it reads the server's rows without `needs_server_rows`", "strategy")
        rows = [streams.server_rows(task) for task in tasks]
        place = np.repeat(np.arange(len(tasks)), [len(own) for own in rows])
        x, y = streams.fetch(np.concatenate(rows), np.array(tasks)[place])
        apart = layout.catalog.setting == "task"
        heads = [self.outputs([task] if apart else [*self.met, *tasks]) for task in tasks]
        among = torch.stack(heads)[torch.from_numpy(place)] | (layout.catalog.setting == "domain")
        return Sample(x, y, x.new_zeros(among.shape).masked_fill(~among, -torch.inf))

    def _built(self) -> Layout:
        if self.layout is None:
            raise InputError(
                "its server must know the model, which a Flower app's own loop does not tell it. "
                "Run it from a scenario.",
                "strategy",
            )
        return self.layout


@dataclass(frozen=True)
class Visit:
    """A client that is about to be sent a round's work."""

    client: int
    position: int = 0
    opens: bool = True
    """Whether the server has yet to accept an update from it on this task."""
    seen: int = 0
    """The round of the last download that it kept; 0 if there was none."""


@dataclass(frozen=True)
class Update:
    """An upload that was accepted."""

    client: int
    payload: Payload
    examples: int
    staleness: int = 0
    """How many merges came between its download and this one."""
    start: Tensors = field(default_factory=dict)
    """The weights that the client was sent, as it decoded them."""
    loss: float = 0.0
    task: int = 0
    """The task that it was trained on."""

    @property
    def weights(self) -> Tensors:
        return dense(self.payload, WEIGHTS)

    @property
    def freshness(self) -> float:
        """(1 + staleness)^-1/2: the usual discount on a stale update."""
        return float((1 + self.staleness) ** -0.5)


def mix(models: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    """The weighted mean of models. An integer tensor is a counter, and takes the largest value."""
    return {
        name: weighted_mean([model[name] for model in models], list(weights))
        if first.is_floating_point()
        else torch.stack([model[name] for model in models]).amax(0)
        for name, first in models[0].items()
    }


def combine(terms: Sequence[Tensors], factors: Sequence[float]) -> Tensors:
    """The sum of factor x term."""
    return {name: weighted_sum([term[name] for term in terms], list(factors)) for name in terms[0]}


def average(server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
    """The weighted mean of the updates. What a stale one loses of its share stays with the model
    as it is: x + sum_i p_i freshness_i (x_i - x)."""
    total = sum(weights)
    models = [update.weights for update in updates]
    shares = [w / total * update.freshness for w, update in zip(weights, updates, strict=True)]
    if any(update.staleness for update in updates):
        return mix([*models, server.weights], [*shares, 1 - sum(shares)])
    return mix(models, shares)


def add_changes(server: Server, updates: Sequence[Update], rate: float) -> Tensors:
    """x + rate x the mean of freshness_i (x_i - start_i). Buffers are averaged instead, because
    a sum of changes could take a variance below 0."""
    moved, parameters = {}, server.parameters
    models = [update.weights for update in updates]
    shares = [rate * update.freshness / len(updates) for update in updates]
    for name, value in parameters.items():
        moved[name] = value.clone()
        for update, model, share in zip(updates, models, shares, strict=True):
            moved[name].add_(model[name] - update.start[name], alpha=share)
    buffers = [
        replace(update, payload={WEIGHTS: {n: t for n, t in model.items() if n not in parameters}})
        for update, model in zip(updates, models, strict=True)
    ]
    return moved | average(server, buffers, [1] * len(updates))
