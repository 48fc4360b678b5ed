"""Measures a client at the end of a task."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedcl.client.messages import ResourceRequest, ResourceUsage
from fedcl.client.round import ClientRound, ClientState, Methods
from fedcl.client.worker import Worker
from fedcl.core.tensors import Tensors, map_tensors, nbytes, tensors_in
from fedcl.data import Split
from fedcl.evaluation.scoring import PASS_BYTES
from fedcl.methods.context import ClientContext, Rows
from fedcl.methods.layout import Layout
from fedcl.methods.method import Method
from fedcl.methods.passes import Passes
from fedcl.metrics.classification import trace_overlap

LABEL_BYTES = 8


def why_no_features(layout: Layout, methods: tuple[Method, ...]) -> str | None:
    if layout.head is None:
        return "it needs a classifier, whose last layer takes the features"
    own = [method.kind for method in methods if method.overrides("forward")]
    return f"'{own[0]}' computes its outputs its own way" if own else None


class ResourceMeter:
    def __init__(self, worker: Worker, split: Split) -> None:
        self.context, self.methods, self.split = worker.context, worker.methods, split
        layout = self.context.layout
        inputs = math.prod(layout.catalog.input_shape) * layout.dtype.itemsize
        self._row_bytes = inputs + LABEL_BYTES * self.context.objective.supervised
        self._revisits = any(method.overrides("positions") for method in self.methods)

    @torch.no_grad()
    def usage(self, asked: ResourceRequest, state: ClientState) -> ResourceUsage:
        held = footprint(self.context, self.methods, asked.client, state)
        sizes = self.context.roster.sizes[asked.client].tolist()
        revisited = sum(sizes[p] for p in self._other_tasks(asked.client, state))
        tally = (state.tally or {}).get(asked.position, {})
        return ResourceUsage(
            held.parameters,
            held.model_bytes,
            held.state_bytes,
            held.memory_bytes + revisited * self._row_bytes,
            sum(sizes) * self._row_bytes,
            tally.get("operations"),
            tally.get("pass_operations"),
            tuple(tally.get("curve", ())),
            self._overlap(asked, state) if asked.model and asked.position else None,
        )

    def _other_tasks(self, client: int, state: ClientState) -> set[int]:
        """The positions whose rows it trains on beside the current task's, and so must keep."""
        if not self._revisits:
            return set()
        views = ClientRound(self.context, self.methods, client, state).views()
        return {p for method, view in views for p in method.positions(view)} - {state.position}

    def _overlap(self, asked: ResourceRequest, state: ClientState) -> float | None:
        """The mean over all pairs of the tasks so far, each under the model that scores it."""
        client_round = ClientRound(self.context, self.methods, asked.client, state)
        shared = self.context.layout.initial(asked.client) | asked.weights
        latest = shared if asked.model == "global" else client_round.latest()
        means = []
        for position in range(asked.position + 1):
            own = client_round.task_weights(position) if asked.model == "local" else {}
            rows = self.context.rows(asked.client, [position], self.split)
            if own is not None and len(rows):
                means.append(self._class_means(latest | own, rows).cpu().numpy())
        # A network that grew gives its earlier tasks fewer features: the others are 0 for them.
        width = max((own.shape[1] for own in means), default=0)
        means = [np.pad(own, ((0, 0), (0, width - own.shape[1]))) for own in means]
        pairs = [trace_overlap(a, b) for a, b in combinations(means, 2)]
        known = [value for value in pairs if value is not None]
        return sum(known) / len(known) if known else None

    def _class_means(self, weights: Tensors, rows: Rows) -> Tensor:
        context, net = self.context, Passes.of(self.context.net.single)
        chunk = max(1, PASS_BYTES[context.layout.device.type] // context.net.row_bytes)
        features, labels = [], []
        for start in range(0, len(rows), chunk):
            x, y, _ = context.fetch(rows[start : start + chunk])
            features.append(net.features(weights, x)[1].double())
            labels.append(y)
        f, y = torch.cat(features), torch.cat(labels)
        return torch.stack([f[y == label].mean(0) for label in y.unique()])


@dataclass(frozen=True)
class Footprint:
    parameters: int
    model_bytes: int
    state_bytes: int
    memory_bytes: int


def footprint(
    context: ClientContext, methods: Methods, client: int, state: ClientState
) -> Footprint:
    """A tensor counts once for each name that it is kept under. Whether two names share their
    storage depends on the cohort and the runtime, and sizes must not."""
    layout = context.layout
    weights = {n: t for n, t in (layout.initial() | state.weights).items() if n not in layout.fixed}
    per_task: list[Tensor] = []
    if any(method.overrides("task_weights") for method in methods):
        unused, per_task = _task_tensors(ClientRound(context, methods, client, state))
        weights = {name: value for name, value in weights.items() if name not in unused}
    trained = [*(t for name, t in weights.items() if name not in layout.buffers), *per_task]
    memory = nbytes([own["memory"] for own in state.methods if "memory" in own])
    return Footprint(
        sum(tensor.numel() for tensor in trained if tensor.is_floating_point()),
        sum(tensor.nbytes for tensor in (*weights.values(), *per_task)),
        nbytes(state.methods) - memory - nbytes(per_task),
        memory,
    )


def _task_tensors(client_round: ClientRound) -> tuple[set[str], list[Tensor]]:
    """The weights that no task is scored with, and the tensors of methods' state that some task
    is. Both are found by watching `task_weights` at work, so a method declares nothing."""
    weights, states = map_tensors(Tensor.detach, (client_round.weights, client_round.states))
    client_round.weights, client_round.states = weights, states  # a new object under each name
    unused = set(weights)
    with _Reads() as reads:
        for position in range(client_round.position + 1):
            own = client_round.task_weights(position) or {}
            reads.note(own)
            unused &= own.keys()
    examples = {id(tensor) for tensor in tensors_in([own.get("memory") for own in states])}
    return (
        {name for name in unused if id(weights[name]) not in reads.seen},
        [t for t in tensors_in(states) if id(t) in reads.seen and id(t) not in examples],
    )


class _Reads(TorchFunctionMode):
    """Notes every tensor that torch is given."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[int] = set()

    def note(self, tree: Any) -> None:
        self.seen.update(map(id, tensors_in(tree)))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        self.note((args, kwargs))
        return func(*args, **(kwargs or {}))
