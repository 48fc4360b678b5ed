"""LoRM (Salami et al. 2025): low-rank adapters that are merged in closed form.

Each task trains an adapter B A on each dense layer: B in one round, and A in the next. With G_k the
Gram matrix of a layer's inputs at client k, the merged layer is the one whose outputs are nearest
to the clients' own:

B = (sum_k B_k A G_k A^T)(sum_k A G_k A^T)^+      A = (sum_k A_k G_k)(sum_k G_k)^+
head = (sum_k W_k G_k)(sum_k G_k)^+               scored: W_0 + (sum_t B_t A_t G_t)(sum_t G_t)^+

Below the head, G is its diagonal alone. So the scored change has a low rank too.
"""

from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.shared.backbone import PartPerTask, by_task, current, part, uniform
from fedcl.methods import Client, Frozen, Layout, Passes, Server, Training, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean
from fedcl.methods.strategy import mismatch
from fedcl.models.adapters import adapter
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.strategies.base import Strategy

GRAMS = "grams"
"""The part that holds, by layer and per row, the diagonal of G or the head's upper triangle."""
_MERGES = "merges"


class LoRM(PartPerTask, SummingStrategy, Strategy):
    """Clients take turns with the two factors of an adapter, which the server merges by least
    squares on their layers' inputs. The tasks' adapters are merged in the same way."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    reveals: ClassVar[str] = "its adapter and head, and the second moments of each layer's inputs"
    schedules: ClassVar[tuple[str, ...]] = ("sync",)

    rank: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank of the adapters. The paper takes 1 for clients that are alike, and 16 for others."""
    off_diagonal: Annotated[float, Field(ge=0, lt=1)] = 0.5
    """The factor on the off-diagonal entries of the head's Gram matrix (gamma in the paper). Lower
    it for clients with few rows."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        notes = super().review(layout, training)
        if not _dense_layers(layout):
            raise InputError(
                f"'{self.kind}' adapts the dense layers below the head, and this model has none. "
                "Use the model 'vit'.",
                "model",
            )
        return notes

    def new_part(self, layout: Layout, draw: np.random.Generator) -> Tensors:
        tensors = {_MERGES: torch.zeros(1, dtype=torch.int64)}
        for kernel in _dense_layers(layout):
            outputs, inputs = layout.initial()[kernel].shape
            rank = min(self.rank, outputs, inputs)
            tensors[f"a/{kernel}"] = uniform(draw, inputs**-0.5, rank, inputs)
            tensors[f"b/{kernel}"] = torch.zeros(outputs, rank)
            tensors[f"gram/{kernel}"] = nn.Buffer(torch.zeros(inputs))
        return tensors

    # The client

    def start_round(self, client: Client) -> Client:
        return super().start_round(client).remember(training=True)

    def frozen(self, client: Client) -> Frozen:
        """The factor that rests, but only once the download has brought its last merge."""
        if not client.state.get("training"):
            return {}
        resting = "a" if _turn(client.weights, client.position) == "b" else "b"
        start = f"{part(client.position)}/{resting}/"
        return {name: True for name in client.weights if name.startswith(start)}

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        adapters = _current_adapters if net.training else _merged_adapters
        return net(weights | adapters(net.layout, weights), x)

    @torch.no_grad()
    def reply(self, client: Client) -> tuple[Client, Payload]:
        layout = client.layout
        rows = client.examples()
        net = client.net()
        weights = client.weights | _current_adapters(layout, client.weights)
        kernels = _dense_layers(layout)
        grams: Tensors = {}

        def add(kernel: str, given: Tensor, output: Tensor) -> Tensor:
            if kernel == layout.head or kernel in kernels:
                inputs = given.reshape(-1, given.shape[-1])
                gram = inputs.T @ inputs if kernel == layout.head else inputs.square().sum(0)
                grams[kernel] = grams.get(kernel, 0) + gram / len(rows)
            return output

        for chunk in rows.chunks(client.training.batch_rows(len(rows))):
            net(weights, chunk.x, add)
        # A layer that the model never calls, such as the output layer of torch's attention, has no
        # inputs to see. Equal Gram matrices give it the plain mean.
        grams = {k: torch.ones_like(weights[k][0]) for k in kernels} | grams
        head = grams.pop(str(layout.head))
        upload = _uploaded(client.shared, client.position)
        client = client.with_weights(nest(f"{part(client.position)}/gram", grams))
        grams[str(layout.head)] = head[_upper_triangle(head)]
        return client.remember(training=False), {WEIGHTS: upload, GRAMS: grams}

    # The server

    def fault(self, server: Server, payload: Payload) -> str | None:
        head = str(server.model_layout.head)
        grams = payload.get(GRAMS, {})
        width = server.weights[head].shape[1]
        wanted = unnest(f"{part(server.position)}/gram", server.weights)
        triangle = server.weights[head].new_empty(width * (width + 1) // 2)
        if found := mismatch(grams, wanted | {head: triangle}):
            return f"in its '{GRAMS}', {found}"
        given = dense(payload, GRAMS)
        squares = [*(given[kernel] for kernel in wanted), _symmetric(given[head], width).diagonal()]
        if any((square < 0).any() for square in squares):
            return f"its '{GRAMS}' hold a negative square"
        expected = _uploaded(server.weights, server.position)
        return super().fault(replace(server, weights=expected), payload)

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        """For each merged matrix, its change times G, and G. The other tensors are averaged."""
        layout = server.model_layout
        task = part(server.position)
        start = server.weights
        head = str(layout.head)
        turn = _turn(start, server.position)
        resting = layout.resting(server.position)
        weights = {name: t for name, t in update.weights.items() if name not in resting}
        sent = dense(update.payload, GRAMS)
        diagonals = {kernel: values.double() for kernel, values in sent.items()}
        gram = _symmetric(diagonals.pop(head), start[head].shape[1])
        grams = {head: gram.diagonal().diag().lerp(gram, self.off_diagonal)}
        for kernel, diagonal in diagonals.items():
            a = start[f"{task}/a/{kernel}"].double()
            grams[f"{task}/{turn}/{kernel}"] = a * diagonal @ a.T if turn == "b" else diagonal
        changes = {name: (weights.pop(name) - start[name]).double() for name in grams}
        products = {n: changes[n] @ g if g.ndim == 2 else changes[n] * g for n, g in grams.items()}
        weights |= nest(f"{task}/gram", diagonals)
        terms = nest("mean", weights) | nest("gram", grams) | nest("product", products)
        return terms, update.examples

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        sums = total.result({})
        start = server.weights
        merged = {name: mean.to(start[name]) for name, mean in unnest("mean", sums).items()}
        for name, gram in unnest("gram", sums).items():
            product = sums[f"product/{name}"]
            if gram.ndim == 2:
                change = product @ torch.linalg.pinv(gram, hermitian=True)
            else:
                change = _quotient(product, gram)
            merged[name] = start[name] + change.to(start[name])
        merges = f"{part(server.position)}/{_MERGES}"
        return server.with_weights(merged | {merges: start[merges] + 1})


def _dense_layers(layout: Layout) -> list[str]:
    return [kernel for kernel in layout.hidden_weights if layout.initial()[kernel].ndim == 2]


def _turn(weights: Tensors, position: int) -> str:
    """The factor that this round trains. B comes first, since it starts at 0."""
    merges = int(weights[f"{part(position)}/{_MERGES}"])
    return "a" if merges % 2 else "b"


def _uploaded(weights: Tensors, position: int) -> Tensors:
    """`weights`, with no other tensor of the current task than the factor that is trained."""
    task = f"{part(position)}/"
    trained = f"{task}{_turn(weights, position)}/"
    return {n: t for n, t in weights.items() if n.startswith(trained) or not n.startswith(task)}


def _current_adapters(layout: Layout, weights: Tensors) -> Tensors:
    adapters: Tensors = {}
    now = current(weights)
    for kernel in _dense_layers(layout):
        a, b = (by_task(weights, f"{factor}/{kernel}")[now][0] for factor in "ab")
        adapters |= adapter(kernel, a, b)
    return adapters


def _merged_adapters(layout: Layout, weights: Tensors) -> Tensors:
    """All tasks' adapters side by side. A task that has not begun has a G of 0."""
    adapters: Tensors = {}
    for kernel in _dense_layers(layout):
        a, b, grams = (by_task(weights, f"{name}/{kernel}") for name in ("a", "b", "gram"))
        weighted = a * _quotient(grams, grams.sum(0))[:, None]
        adapters |= adapter(kernel, weighted.flatten(0, 1), b.transpose(0, 1).flatten(1))
    return adapters


def _quotient(values: Tensor, diagonal: Tensor) -> Tensor:
    """`values` times the pseudo-inverse of a diagonal matrix, where they are 0 wherever that is."""
    return values / diagonal.where(diagonal > 0, 1)


def _upper_triangle(square: Tensor) -> Tensor:
    return torch.ones_like(square, dtype=torch.bool).triu()


def _symmetric(triangle: Tensor, width: int) -> Tensor:
    square = triangle.new_zeros(width, width)
    square[_upper_triangle(square)] = triangle
    return square + square.triu(1).T
