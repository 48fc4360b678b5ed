"""Measures what a client holds and has spent at the end of a task."""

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
from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from fedcl.core.tensors import Tensors, map_tensors, nbytes, tensors_in
from fedcl.data.orders import scored_positions
from fedcl.evaluation.scoring import PASS_BYTES
from fedcl.methods import Layout
from fedcl.methods.capabilities import Capabilities
from fedcl.methods.context import Rows
from fedcl.metrics.classification import trace_overlap
from fedcl.metrics.names import NEED_OBJECTIVE
from fedcl.training.context import TrainingContext


def why_no_features(layout: Layout, capabilities: Capabilities) -> str | None:
    """Why the model's features cannot be compared between tasks, if they cannot."""
    if layout.head is None or "trace_overlap" not in layout.objective.metrics:
        return NEED_OBJECTIVE["trace_overlap"]
    kinds = [capabilities.methods[m].kind for m in capabilities.having["forward"]]
    return f"'{kinds[0]}' computes its outputs its own way" if kinds else None


class ResourceMeter:
    """Answers `ResourceRequest`s: the sizes of what a client holds, and what a task cost it."""

    def __init__(self, context: TrainingContext) -> None:
        self.context = context
        self.split = context.resolved.scenario.evaluation.split
        layout = self.context.layout
        inputs = math.prod(layout.catalog.input_shape) * layout.dtype.itemsize
        self._row_bytes = inputs + context.objective.target_bytes

    @torch.no_grad()
    def usage(self, asked: ResourceRequest, state: ClientState) -> ResourceUsage:
        """The figures of one client in this state."""
        held = footprint(self.context, asked.client, state)
        roster = self.context.roster
        order = roster.orders[asked.client]
        sizes = dict(zip(order, roster.sizes[asked.client].tolist(), strict=False))
        others = {order[p] for p in self._other_tasks(asked.client, state)}
        revisited = sum(sizes[task] for task in others - {order[state.position]})
        measured = (state.measurements or {}).get(asked.position, {})
        return ResourceUsage(
            parameters=held.parameters,
            model_bytes=held.model_bytes,
            state_bytes=held.state_bytes,
            stored_bytes=held.memory_bytes + revisited * self._row_bytes,
            data_bytes=sum(sizes.values()) * self._row_bytes,
            operations=measured.get("operations"),
            pass_operations=measured.get("pass_operations"),
            curve=tuple(measured.get("curve", ())),
            trace_overlap=self._overlap(asked, state) if asked.model and asked.position else None,
        )

    def _other_tasks(self, client: int, state: ClientState) -> set[int]:
        """The positions whose rows a method has it train on, and so keep."""
        if not self.context.capabilities.having["positions"]:
            return set()
        views = ClientRound(self.context, client, state).views()
        return {p for method, view in views for p in method.positions(view)}

    def _overlap(self, asked: ResourceRequest, state: ClientState) -> float | None:
        """The mean over all pairs of the tasks so far, each under the model that scores it."""
        client_round = ClientRound(self.context, asked.client, state)
        shared = self.context.layout.initial(asked.client) | asked.weights
        latest = shared if asked.model == "global" else client_round.latest()
        order = self.context.roster.orders[asked.client]
        ended = asked.position + 1
        means = []
        for position in scored_positions(order, ended, ended):
            task_weights = client_round.task_weights(position) if asked.model == "local" else {}
            rows = self.context.rows(asked.client, [position], self.split)
            if task_weights is not None and len(rows):
                means.append(self._class_means(latest | task_weights, rows).cpu().numpy())
        # A network that grew gives its earlier tasks fewer features: the others are 0 for them.
        width = max((class_means.shape[1] for class_means in means), default=0)
        means = [
            np.pad(class_means, ((0, 0), (0, width - class_means.shape[1])))
            for class_means in means
        ]
        pairs = [trace_overlap(a, b) for a, b in combinations(means, 2)]
        known = [value for value in pairs if value is not None]
        return sum(known) / len(known) if known else None

    def _class_means(self, weights: Tensors, rows: Rows) -> Tensor:
        context = self.context
        net = self.context.passes()
        chunk = max(1, PASS_BYTES[context.layout.device.type] // context.net.row_bytes)
        features = []
        labels = []
        for start in range(0, len(rows), chunk):
            x, y, _ = context.fetch(rows[start : start + chunk])
            features.append(net.features(weights, x)[1].double())
            labels.append(y)
        all_features = torch.cat(features)
        y = torch.cat(labels)
        return torch.stack([all_features[y == label].mean(0) for label in y.unique()])


@dataclass(frozen=True)
class Footprint:
    """The sizes of a client's model, of its methods' state, and of its stored examples."""

    parameters: int
    model_bytes: int
    state_bytes: int
    memory_bytes: int


def footprint(context: TrainingContext, client: int, state: ClientState) -> Footprint:
    """What a client holds. A tensor counts once for each name that it is kept under.

    Whether two names share their storage depends on the cohort and the runtime, and sizes must not.
    """
    layout = context.layout
    weights = {n: t for n, t in (layout.initial() | state.weights).items() if n not in layout.fixed}
    per_task: list[Tensor] = []
    if context.capabilities.has_task_weights:
        unused, per_task = _task_tensors(ClientRound(context, client, state))
        weights = {name: value for name, value in weights.items() if name not in unused}
    trained = [*(t for name, t in weights.items() if name not in layout.buffers), *per_task]
    memory = nbytes(
        [method_state["memory"] for method_state in state.methods if "memory" in method_state]
    )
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
            task_weights = client_round.task_weights(position) or {}
            reads.note(task_weights)
            unused &= task_weights.keys()
    examples = {
        id(tensor) for tensor in tensors_in([method_state.get("memory") for method_state in states])
    }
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
