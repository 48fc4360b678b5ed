"""The two ways to run a whole cohort through a network at once."""

import threading
import warnings
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from fedcl.core.tensors import Tensors
from fedcl.methods.layout import Layout
from fedcl.training import batched_layers
from fedcl.training.forward_context import ForwardContext
from fedcl.training.single import FunctionalModel, run
from fedcl.training.stacking import for_each_client, padded_to, without_padding

# For an operation without a batching rule, vmap loops over the clients, which is still right.
warnings.filterwarnings("ignore", "There is a performance drop because we have not yet")


class CohortPath(Protocol):
    """A network as a function of a cohort's weights and rows."""

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor: ...


class BatchedLayersPath(threading.local):
    """Runs all clients' rows as one batch, through layers that hold a weight for each client.

    This is the fastest path. It is right only if the code between the layers treats rows apart.
    """

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._modules: dict[bool, nn.Module] = {}

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        return run(self.layout, self.module(ctx.training), ctx, x)

    def module(self, training: bool) -> nn.Module:
        """This thread's copy of the network in one mode."""
        if training not in self._modules:
            self._modules[training] = batched_layers.batched(self.layout, training)
        return self._modules[training]


class VmapPath:
    """Maps the unchanged network over the clients, who so stay apart whatever it computes.

    The network sees no padding: clients with equally many rows are mapped together.
    """

    def __init__(self, single: FunctionalModel) -> None:
        self.single = single

    def __call__(self, ctx: ForwardContext, x: Tensor) -> Tensor:
        weights = {name: ctx.weights[name] for name in self.single.prepared().layout.held}
        width = max(map(len, weights.values()))
        weights = {
            n: t if len(t) == width else t.expand(width, *t.shape[1:]) for n, t in weights.items()
        }
        keys = {} if ctx.keys is None else {"keys": ctx.keys}
        x = x.unflatten(0, (width, -1))

        def one(own: Tensors, key: Tensors, rows: Tensor) -> Tensor:
            alone = {name: tensor[None] for name, tensor in own.items()}
            keys = key["keys"][None] if key else None
            return self.single(replace(ctx, weights=alone, keys=keys, counts=None), rows)

        parts = [
            padded_to(x.shape[1], for_each_client(one, len(rows), own, key, rows[:, :count]))
            for count, (own, key, rows) in without_padding(ctx.counts, (weights, keys, x))
        ]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(0, 1)
