"""A run as a server knows it when the model and the data are on its nodes alone."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog, Roster, Streams
from fedcl.flower.handshake import ALIVE, ModelSummary
from fedcl.flower.rows import AppRows
from fedcl.methods import BaseStrategy, Layout
from fedcl.methods.capabilities import Capabilities
from fedcl.metrics.names import SCORES
from fedcl.models import Model
from fedcl.runtimes.remote.protocol import Packet
from fedcl.runtimes.remote.records import to_tensors
from fedcl.scenario import Scenario
from fedcl.scenario.resolved import ResolvedScenario


class DescribedLayout(Layout):
    """The tensors of a model that the server cannot build, with the roles that a node gave them."""

    runnable = False

    def __init__(
        self, summary: ModelSummary, initial: Tensors, alive: Tensors, catalog: Catalog, seed: int,
        device: torch.device, dtype: torch.dtype | None,
    ) -> None:  # fmt: skip
        self.catalog, self.seed, self.device = catalog, seed, device
        self.saved, self.dtype = tuple(initial), dtype or torch.float32
        self.canonical = {name: summary.canonical.get(name, name) for name in initial}
        self._initial = {
            name: tensor.to(device, dtype if tensor.is_floating_point() else None)
            for name, tensor in initial.items()
            if name not in summary.canonical
        }
        self.trainable = tuple(name for name in summary.trainable if name in initial)
        self.buffers = tuple(name for name in summary.buffers if name in initial)
        self.fixed = frozenset(self._initial) - {*self.trainable, *self.buffers}
        self.kernels, self.alive = summary.kernels, {n: t.to(device) for n, t in alive.items()}
        self.added, self.settles, self.starts, self._personal = (), {}, {}, {}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            raise InputError("its server must run the model. Pass `model=` to `start`.", "strategy")


class DescribedCapabilities(Capabilities):
    """What a round must know of methods that run on the nodes."""

    def __init__(self, strategy: BaseStrategy, summary: ModelSummary) -> None:
        self.strategy, self.topology = strategy, strategy.topology
        self.shared, self.bounds = summary.shared, summary.bounds
        self.personal, self.has_global = summary.personal, summary.has_global


def layout_from(
    reply: Packet, initial: Tensors, model: Model | None, catalog: Catalog, seed: int,
    device: torch.device, dtype: torch.dtype | None,
) -> Layout:  # fmt: skip
    """The layout that a node's `ModelSummary` describes. Raises ValueError if that is impossible.

    With a `model` the server can run the network too. A `dtype` of None keeps each tensor's own.
    """
    summary, added = reply.expect(ModelSummary), reply.weights(device)
    alive = to_tensors(reply.parts[ALIVE]) if ALIVE in reply.parts else {}
    named = {*summary.shared, *summary.kernels, *summary.canonical.values(), *alive}
    if unknown := named - initial.keys() - added.keys():
        raise ValueError(f"its model has a tensor '{min(unknown)}', which the initial arrays lack")
    if summary.score not in SCORES:
        raise ValueError(f"it has the unknown score '{summary.score}'")
    layout: Layout = DescribedLayout(summary, initial, alive, catalog, seed, device, dtype)
    if model is not None:
        layout = Layout(model, catalog, seed, device, layout.dtype, initial)
    roles = {name: nn.Buffer(t) if name in summary.buffers else t for name, t in added.items()}
    spans = {name: range(summary.starts.get(name, 0), end) for name, end in summary.settles.items()}
    layout.include(roles, spans)
    return layout


class DescribedScenario(ResolvedScenario):
    """Takes the model and the methods as nodes describe them. The nodes have checked both."""

    def __init__(
        self, scenario: Scenario, roster: Roster, layout: Layout, summary: ModelSummary,
        server_rows: AppRows | None,
    ) -> None:  # fmt: skip
        self.layout, self._summary, self._server_rows = layout, summary, server_rows
        super().__init__(scenario, layout.catalog, roster, layout.device)

    def _resolve_model(self, device: torch.device, initial: Tensors | None) -> None:
        self.notes, self.score = [], self._summary.score
        self.capabilities = DescribedCapabilities(self.strategy, self._summary)

    def _check(self) -> None:
        return

    @cached_property
    def server_streams(self) -> Streams | None:
        """The rows that were passed to `start`, if any."""
        if self._server_rows is None:
            return None
        streams = self._server_rows.server_streams(self.catalog, self.roster)
        return streams.to(self.layout.device, self.layout.dtype)
