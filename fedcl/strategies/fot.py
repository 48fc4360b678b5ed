"""Federated orthogonal training (Bakman et al. 2024): the server keeps updates off old inputs.

each round:    W = W + D (I - U U^T),  where D is the mean update of a layer and U its basis
a task's end:  S = sum over clients of X Omega,  with X the layer's inputs and Omega standard normal
               U gains leading singular vectors of (I - U U^T) S, until it holds `threshold` of S

A bias counts as the weight of one more input, which is always 1.
"""

from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import pad, unfold

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.methods import Client, Layout, Method, Server, Training, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean
from fedcl.methods.growth import Growing
from fedcl.methods.strategy import mismatch
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.strategies.base import Strategy
from fedcl.strategies.shared.distilling import personal_model_conflict

SKETCH = "sketch"


class FOT(SummingStrategy, Strategy):
    """Clients train plainly, and the server removes what would change old tasks' outputs."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    schedules: ClassVar[tuple[str, ...]] = ("sync",)
    in_step: ClassVar[bool] = True
    reveals: ClassVar[str] = "its weights, and for each task a random sketch of each layer's inputs"

    threshold: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The share of a layer's input energy that is protected after the first task. Raise it to
    forget less; too much leaves new tasks no room."""
    increment: Annotated[float, Field(ge=0, le=1)] = 0.001
    """What that share grows by with each task."""
    samples: PositiveInt = 256
    """The most rows that a client makes its sketch from. More are slower, and more exact."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        for kernel in _kernels(layout):
            layer = _layer(layout, kernel)
            plain = type(layer) is nn.Conv2d and layer.groups == 1 and layer.padding_mode == "zeros"
            if not (isinstance(layer, nn.Linear) or (plain and not isinstance(layer.padding, str))):
                raise InputError(
                    "'fot' works on linear layers and on plain 2-D convolutions with a number for "
                    f"their padding, and '{kernel}' belongs to neither",
                    "model",
                )
        if not _kernels(layout):
            raise InputError("'fot' needs a trained linear layer that all tasks share", "model")
        return []

    def refuses(self, other: Method) -> str | None:
        if isinstance(other, Growing):
            return "its bases are of layers of one size. Use 'fedavg' with this learner."
        return personal_model_conflict(other)

    # The client

    @torch.no_grad()
    def end_task(self, client: Client) -> Client:
        layout = client.layout
        draw = client.generator("sketch")
        sketches = {kernel: torch.zeros_like(form) for kernel, form in _sketches(layout).items()}

        def add(kernel: str, given: Tensor, output: Tensor) -> Tensor:
            if kernel in sketches:
                x = _inputs(_layer(layout, kernel), given, len(sketches[kernel]))
                omega = torch.from_numpy(draw.standard_normal(x.shape, "float32")).to(x)
                sketches[kernel].addmm_(x.T, omega)
            return output

        if client.practised:
            for x in client.examples(self.samples).x.split(32):
                client.net()(client.received, x, add)
        return client.remember(sketch=sketches, position=client.position)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        """A client that missed its task's last round ends that task late, and sends no sketch."""
        due = client.state.get("position") == client.position
        sketch = {SKETCH: client.state[SKETCH]} if due else {}
        return client.remember(sketch={}, position=None), {WEIGHTS: client.shared, **sketch}

    # The server

    def prepare(self, server: Server) -> Server:
        """The bases grow only when the next task begins, so that a run can still be extended."""
        state = server.state
        ended = server.state.get("position", server.position)
        if ended >= server.position or not state[SKETCH]:
            return server
        share = min(1, self.threshold + self.increment * ended)
        bases = state.get("bases", {})
        grown = {
            kernel: widened(bases.get(kernel, sketch[:, :0]), sketch, share)
            for kernel, sketch in state[SKETCH].items()
        }
        return server.remember(bases=grown, sketch={})

    def fault(self, server: Server, payload: Payload) -> str | None:
        if SKETCH in payload:
            found = mismatch(payload[SKETCH], _sketches(server.model_layout))
            if found:
                return f"in its '{SKETCH}', {found}"
        return super().fault(server, payload)

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        sketches = dense(update.payload, SKETCH)
        per_row = {kernel: sketch / update.examples for kernel, sketch in sketches.items()}
        return update.weights | nest(SKETCH, per_row), update.examples

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        layout = server.model_layout
        old = server.weights
        bases = server.state.get("bases", {})
        mean = {name: tensor for name, tensor in total.result({}).items() if name in old}
        if bases:  # What has no basis, such as a normalisation layer's scale, stays as it is.
            task_heads = _names(layout, layout.head) if layout.head not in (None, *bases) else []
            held = {name: old[name] for name in server.parameters if name not in task_heads}
            for kernel, basis in bases.items():
                held |= _projected(old, mean, _names(layout, kernel), basis)
            mean |= held
        server = server.with_weights(mean)
        sketch = unnest(SKETCH, total.sums())
        return server.remember(sketch=sketch, position=server.position) if sketch else server


def widened(basis: Tensor, sketch: Tensor, share: float) -> Tensor:
    """The basis with as few more columns as make it hold that share of the sketch's energy."""
    known = basis.double()
    whole = sketch.double()
    vectors, values, _ = torch.linalg.svd(whole - known @ (known.T @ whole))
    left_out = values.square().flip(0).cumsum(0).flip(0)
    # The floor keeps rounding errors from being taken for directions.
    count = int((left_out > max(1 - share, 1e-10) * whole.square().sum()).sum())
    orthonormal: Tensor = torch.linalg.qr(torch.cat([known, vectors[:, :count]], 1)).Q
    return orthonormal.to(basis.dtype).contiguous()


def _projected(old: Tensors, new: Tensors, names: list[str], basis: Tensor) -> Tensors:
    parts = [(new[name] - old[name]).reshape(len(old[name]), -1) for name in names]
    change = torch.cat(parts, 1)
    free = (change - change @ basis @ basis.T).split([part.shape[1] for part in parts], 1)
    return {
        name: old[name] + part.reshape_as(old[name]) for name, part in zip(names, free, strict=True)
    }


def _inputs(layer: nn.Module, given: Tensor, width: int) -> Tensor:
    """One row for each use of the layer's weights. A convolution is used once for each patch."""
    if isinstance(layer, nn.Conv2d):
        given = unfold(
            given,
            kernel_size=layer.kernel_size,
            dilation=layer.dilation,
            padding=layer.padding,  # type: ignore[arg-type]
            stride=layer.stride,
        ).mT
    return pad(given.flatten(0, -2), (0, width - given.shape[-1]), value=1)


def _kernels(layout: Layout) -> tuple[str, ...]:
    """Where each task has outputs of its own, the head needs no protection."""
    shared = layout.head in layout.trainable and layout.catalog.setting != "task"
    return (*layout.kernels, str(layout.head)) if shared else layout.kernels


def _names(layout: Layout, kernel: str | None) -> list[str]:
    names = str(kernel), str(kernel).removesuffix("weight") + "bias"
    return [name for name in names if name in layout.trainable]


def _sketches(layout: Layout) -> Tensors:
    """By kernel, a tensor of its sketch's shape and type, which takes no memory."""
    first = layout.initial()
    sides = {k: sum(first[n][0].numel() for n in _names(layout, k)) for k in _kernels(layout)}
    return {
        kernel: first[kernel].new_zeros(()).expand(side, side) for kernel, side in sides.items()
    }


def _layer(layout: Layout, kernel: str) -> nn.Module:
    return layout.module.get_submodule(kernel.rpartition(".")[0])
