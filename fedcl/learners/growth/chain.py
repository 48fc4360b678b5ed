"""A chain of dense layers, and the ways to grow it.

A layer `l` is the tensors `l.weight` and `l.bias`. A hidden layer ends in a ReLU, unless it was
inserted: then `l.activation` holds (p, q, u) for each unit's p z + (q + u z) / (1 + z^2).
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedcl.core.tensors import Tensors
from fedcl.methods import Layout, Passes, Sample
from fedcl.objectives.base import Objective

_LETTERS = {nn.Flatten: "f", nn.Linear: "l", nn.ReLU: "r", nn.Dropout: "d"}
_ROWS = ("weight", "bias", "activation")


@dataclass(frozen=True)
class Chain:
    """A network that is a chain of dense layers, which can be run and widened by their names."""

    layers: tuple[str, ...]
    """From the first to the head."""
    dropout: Mapping[str, float]
    objective: Objective

    @property
    def hidden(self) -> tuple[str, ...]:
        """The names of all layers but the last."""
        return self.layers[:-1]

    @property
    def head(self) -> str:
        """The name of the last layer."""
        return self.layers[-1]

    def after(self, layer: str) -> str:
        """The name of the layer that reads this one's outputs."""
        return self.layers[self.layers.index(layer) + 1]

    def grown(self, weights: Tensors) -> "Chain":
        """The model's chain with the layers that `weights` have had inserted."""
        layers = []
        for layer in self.layers:
            count = 1
            while f"{inserted(layer, count)}.weight" in weights:
                layers.append(inserted(layer, count))
                count += 1
            layers.append(layer)
        return replace(self, layers=tuple(layers))

    def widths(self, weights: Tensors) -> list[int]:
        """The number of units in each hidden layer."""
        return [len(weights[f"{layer}.bias"]) for layer in self.hidden]

    def activate(self, weights: Tensors, layer: str, z: Tensor, net: Passes | None) -> Tensor:
        """With dropout if `net` is in training mode."""
        h = activation(z, weights.get(f"{layer}.activation"))
        rate = self.dropout.get(layer)
        if net is None or not net.training or not rate:
            return h
        return h * (net.random.uniform(*h.shape) > rate) / (1 - rate)

    def run(
        self, weights: Tensors, x: Tensor, net: Passes | None = None
    ) -> tuple[Tensors, Tensors]:
        """By layer, its inputs and its sums before the activation. The head's are the outputs."""
        inputs = {}
        sums = {}
        h = x.flatten(1)
        for layer in self.layers:
            inputs[layer] = h
            sums[layer] = affine(weights, layer, h)
            if layer != self.head:
                h = self.activate(weights, layer, sums[layer], net)
        return inputs, sums

    def losses(self, weights: Tensors, rows: Sample) -> Tensor:
        """The loss of each row."""
        outputs = self.run(weights, rows.x)[1][self.head]
        return self.objective.losses(outputs + rows.closed, rows.x, rows.y)

    def backward(
        self, weights: Tensors, rows: Sample, direction: Tensor | None = None
    ) -> tuple[Tensors, Tensors]:
        """By layer, its inputs, and each row's gradient in its sums: of the row's loss, or else of
        its outputs along `direction`."""
        with torch.enable_grad():
            inputs, sums = self.run(weights, rows.x.detach().requires_grad_())
            outputs = sums[self.head]
            if direction is None:
                total = self.objective.losses(outputs + rows.closed, rows.x, rows.y).sum()
            else:
                total = (outputs * direction).sum()
            gradients = torch.autograd.grad(total, list(sums.values()))
        return {n: h.detach() for n, h in inputs.items()}, dict(zip(sums, gradients, strict=True))

    def widen(
        self, weights: Tensors, layer: str, units: Tensors, outgoing: Tensor | None = None
    ) -> Tensors:
        """`weights` with further `units` in a hidden layer, whose tensors are named `weight`,
        `bias` and perhaps `activation`. Without `outgoing` weights they change no output."""
        above = f"{self.after(layer)}.weight"
        if outgoing is None:
            outgoing = weights[above].new_zeros(len(weights[above]), len(units["bias"]))
        wider = {f"{layer}.{n}": torch.cat([weights[f"{layer}.{n}"], t]) for n, t in units.items()}
        return weights | wider | {above: torch.cat([weights[above], outgoing], 1)}

    def split(self, weights: Tensors, layer: str, units: Tensor, offsets: Tensor) -> Tensors:
        """`weights` with two halves in place of each of these `units` of a hidden layer. They lie
        at plus and minus the unit's row of `offsets`, whose last column is for the bias."""
        above = f"{self.after(layer)}.weight"
        moves = {"weight": offsets[:, :-1], "bias": offsets[:, -1]}
        halves = {n: weights[f"{layer}.{n}"][units] - move for n, move in moves.items()}
        moved = {
            f"{layer}.{n}": weights[f"{layer}.{n}"].index_add(0, units, move)
            for n, move in moves.items()
        }
        outgoing = weights[above][:, units] / 2
        moved[above] = weights[above].index_copy(1, units, outgoing)
        return self.widen(weights | moved, layer, halves, outgoing)

    def keep(self, weights: Tensors, layer: str, units: Tensor | slice) -> Tensors:
        """`weights` with only those `units` of a hidden layer."""
        above = f"{self.after(layer)}.weight"
        names = (f"{layer}.{name}" for name in _ROWS)
        kept = {name: weights[name][units] for name in names if name in weights}
        return weights | kept | {above: weights[above][:, units]}


@lru_cache(maxsize=4)
def find_chain(layout: Layout) -> Chain | None:
    """None unless the model is Linear layers with biases, with ReLU and Dropout between them."""
    module = layout.module
    if type(module) is not nn.Sequential or layout.head is None:
        return None
    letters = "".join(_LETTERS.get(type(layer), "?") for layer in module)
    if not re.fullmatch("f?(lrd?)*l", letters):
        return None
    layers = list[str]()
    dropout = dict[str, float]()
    for name, layer in module.named_children():
        if isinstance(layer, nn.Linear):
            layers.append(name)
        elif isinstance(layer, nn.Dropout):
            dropout[layers[-1]] = layer.p
    # A layer that is used twice or has no bias leaves fewer tensors.
    whole = len(list(module.parameters())) == 2 * letters.count("l")
    return Chain(tuple(layers), dropout, layout.objective) if whole else None


def inserted(layer: str, number: int) -> str:
    """The name of a layer inserted before one of the model's. A higher number is nearer to it."""
    return f"{layer}.before{number}"


def deepen(weights: Tensors, layer: str) -> Tensors:
    """`weights` with the identity inserted right before one of the model's layers."""
    number = 1
    like = weights[f"{layer}.weight"]
    while f"{inserted(layer, number)}.weight" in weights:
        number += 1
    width = like.shape[1]
    name = inserted(layer, number)
    return weights | {
        f"{name}.weight": like.new_ones(width).diag(),
        f"{name}.bias": like.new_zeros(width),
        f"{name}.activation": like.new_tensor([1, 0, 0]).repeat(width, 1),
    }


def affine(weights: Tensors, layer: str, h: Tensor) -> Tensor:
    """Applies a dense layer, without its activation."""
    return functional.linear(h, weights[f"{layer}.weight"], weights[f"{layer}.bias"])


def activation(z: Tensor, rational: Tensor | None) -> Tensor:
    """Applies ReLU, or the rational function of a layer that SENN has inserted."""
    if rational is None:
        return z.relu()
    p, q, u = rational.unbind(1)
    return p * z + (q + u * z) / (1 + z.square())


def random_units(count: int, inputs: int, draw: np.random.Generator, like: Tensor) -> Tensors:
    """The weights and biases that torch would start a layer with."""
    drawn = torch.from_numpy(draw.uniform(-1, 1, (count, inputs + 1)) * inputs**-0.5).to(like)
    return {"weight": drawn[:, 1:].contiguous(), "bias": drawn[:, 0].contiguous()}


def with_ones(h: Tensor) -> Tensor:
    """Inputs with a last column for the bias."""
    return functional.pad(h, (0, 1), value=1)
