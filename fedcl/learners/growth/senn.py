"""Self-expanding neural networks (Mitchell et al. 2023). With g a layer's gradient in its sums, A
the second moment of its inputs a, and G that of the outputs' gradients in its sums:

    eta = sum over layers of tr(D^T G^-1 D A^-1),    D = E[g a^T]
    a further input f gains c^T G^-1 c / E[f^2],     c = E[f r],  r = g - D A^-1 a

Units and layers are added while gain / eta > ratio and gain > least_gain.
"""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import Widening
from fedcl.learners.growth.chain import Chain, activation, deepen, inserted, random_units, with_ones
from fedcl.methods import Client, Layout, Passes, Sample, fit
from fedcl.methods.growth import Bounds

_TINY = 1e-12


@dataclass(frozen=True)
class LayerStats:
    """One layer on some rows. Gradients are taken in coordinates in which G is the identity."""

    inputs: Tensor
    gradients: Tensor
    root: Tensor
    """A's Cholesky factor."""

    def explained(self, values: Tensor) -> Tensor:
        """The part of each column that is a linear function of the layer's inputs."""
        a = with_ones(self.inputs)
        return a @ torch.cholesky_solve(a.T @ values / len(a), self.root)

    @property
    def eta(self) -> float:
        """The layer's part of the natural expansion score."""
        return float((self.gradients * self.explained(self.gradients)).sum()) / len(self.inputs)

    @property
    def residual(self) -> Tensor:
        """The part of each row's gradient that the layer's present inputs cannot explain."""
        return self.gradients - self.explained(self.gradients)


StatsByLayer = dict[str, LayerStats]


def layer_stats(
    chain: Chain, weights: Tensors, rows: Sample, damping: float, draw: np.random.Generator
) -> StatsByLayer:
    """Measures each layer's inputs and gradients, and the Kronecker factors A and G."""

    def root(values: Tensor) -> Tensor:
        moment = values.T @ values / len(values)
        moment.diagonal().add_(damping * moment.diagonal().mean() + _TINY)
        factor: Tensor = torch.linalg.cholesky_ex(moment).L  # NaN after divergence: no growth
        return factor

    shape = len(rows), len(weights[f"{chain.head}.bias"])
    signs = torch.from_numpy(draw.choice([-1.0, 1.0], shape)).to(rows.closed)
    inputs, gradients = chain.backward(weights, rows)
    probes = chain.backward(weights, rows, signs * rows.closed.isfinite())[1]
    return {
        layer: LayerStats(
            inputs=inputs[layer],
            gradients=torch.linalg.solve_triangular(
                root(probes[layer]), gradients[layer].T, upper=False
            ).T,
            root=root(with_ones(inputs[layer])),
        )
        for layer in chain.layers
    }


def gains(features: Tensor, residual: Tensor) -> Tensor:
    """What each column of `features` would add to eta, at least."""
    c = features.T @ residual / len(features)
    return c.square().sum(1) / (features.square().mean(0) + _TINY)


def unbiased_gains(features: Tensor, residual: Tensor, energy: Tensor) -> Tensor:
    """As `gains`, without each row's product with itself: on few rows, those alone pass for one."""
    chance = features.square().T @ residual.square().sum(1)
    pairs = (features.T @ residual).square().sum(1) - chance
    return pairs / len(features) ** 2 / (energy + _TINY)


class SENN(Widening):
    """Adds the units and layers that would let the natural gradient cut the loss much faster."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    needs_hidden_layer: ClassVar[bool] = False

    ratio: NonNegativeFloat = 0.03
    """The share by which an addition must raise the expansion score (tau in the paper). Lower it to
    grow more."""
    least_gain: NonNegativeFloat = 0.0025
    """The amount by which an addition must raise the score (alpha in the paper). It ends growth
    once the loss is low; raise it to end sooner."""
    layer_cost: PositiveFloat = 2.0
    """What a new layer's gain is divided by. Raise it to prefer width to depth."""
    max_layers: NonNegativeInt = 2
    """How many layers may be inserted in all. Set 0 to grow in width alone."""
    every: PositiveInt = 2
    """The rounds between two searches for additions. Raise it to grow more slowly and spend less
    time searching."""
    candidates: PositiveInt = 32
    """How many random units a search tries in each layer. More find better units, and take
    longer."""
    steps: NonNegativeInt = 20
    """The steps of gradient ascent that improve each candidate. More find better units, and take
    longer."""
    damping: PositiveFloat = 0.01
    """The share of their mean diagonal that is added to the diagonals of the curvature factors A
    and G. Raise it if growth is erratic."""
    examples: PositiveInt = 2048
    """How many of the task's rows a search takes: half to improve units on, half to judge them.
    Lower it to save time."""

    def bounds(self, layout: Layout) -> Bounds:
        bounds = dict(super().bounds(layout))
        most = self.max_width
        if not self.max_layers:
            return bounds
        for layer in self.chain(layout).layers:
            units, inputs = bounds[f"{layer}.weight"]
            bounds[f"{layer}.weight"] = units, max(inputs, most)
            for name in (inserted(layer, n + 1) for n in range(self.max_layers)):
                bounds[f"{name}.weight"] = (most, most)
                bounds[f"{name}.bias"] = (most,)
                bounds[f"{name}.activation"] = most, 3
        return bounds

    def common(self, client: Client) -> Tensors:
        # Behind an inserted layer, a weight reads units that other clients do not have.
        weights = client.weights
        layers = self.chain(client.layout).layers
        apart = {f"{layer}.weight" for layer in layers if f"{inserted(layer, 1)}.weight" in weights}
        return {name: weights[name] for name in client.layout.trainable if name not in apart}

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        chain = self.chain(net.layout).grown(weights)
        return chain.run(weights, x, net)[1][chain.head]

    def start_round(self, client: Client) -> Client:
        if client.round == 1 or client.round % self.every:
            return client
        rows = client.examples(self.examples)
        draw = client.generator("candidates")
        if len(rows) < 2:
            return client
        order = torch.from_numpy(draw.permutation(len(rows))).to(rows.x.device)
        chain = self.chain(client.layout).grown(client.weights)
        weights = client.weights
        first_half, second_half = order.chunk(2)
        seen = layer_stats(chain, weights, rows[first_half], self.damping, draw)
        held = layer_stats(chain, weights, rows[second_half], self.damping, draw)
        needed = max(self.least_gain, self.ratio * sum(stats.eta for stats in held.values()))
        for layer in reversed(chain.hidden):  # top down, so that its measured inputs stay valid
            above = chain.after(layer)
            rational = f"{layer}.activation" in weights
            units = self._propose(seen[layer].inputs, seen[above].residual, rational, draw)
            features = _features(units, held[layer].inputs)
            if chosen := _choose(features, held[above], needed, self.room(client, layer)):
                weights = chain.widen(weights, layer, {n: t[chosen] for n, t in units.items()})
        if weights is client.weights:
            weights = self._deepened(client, seen, held, needed)
        return self.record(client.with_weights(weights))

    def _propose(
        self, inputs: Tensor, residual: Tensor, rational: bool, draw: np.random.Generator
    ) -> Tensors:
        units = random_units(self.candidates, inputs.shape[1], draw, inputs)
        if rational:
            drawn = draw.normal(size=(self.candidates, 3))
            units["activation"] = torch.from_numpy(drawn).to(inputs)

        def loss(candidates: Tensors, _: int) -> Tensor:
            return -(gains(_features(candidates, inputs), residual) + _TINY).log().sum()

        units = fit(units, loss, range(self.steps), 0.2 * inputs.shape[1] ** -0.5)
        # A gain does not depend on a unit's scale, but a large unit makes SGD diverge.
        size = _features(units, inputs).square().mean(0).sqrt().clamp_min(1)[:, None]
        if rational:
            size = size.maximum(units["activation"].norm(dim=1, keepdim=True))
            return units | {"activation": units["activation"] / size}
        return {"weight": units["weight"] / size, "bias": units["bias"] / size[:, 0]}

    def _deepened(
        self, client: Client, seen: StatsByLayer, held: StatsByLayer, needed: float
    ) -> Tensors:
        layers = self.chain(client.layout).layers
        if len(held) - len(layers) >= self.max_layers:
            return client.weights
        gain = {
            layer: float(_layer_gains(held[layer])[_layer_gains(seen[layer]).argmax()])
            for layer in layers
            if held[layer].inputs.shape[1] <= self.max_width
        }
        best = max(gain, key=gain.__getitem__, default=None)
        if best is not None and gain[best] > self.layer_cost * needed:
            return deepen(client.weights, best)
        return client.weights


def _features(units: Tensors, inputs: Tensor) -> Tensor:
    sums = functional.linear(inputs, units["weight"], units["bias"])
    return activation(sums, units.get("activation"))


def _choose(features: Tensor, above: LayerStats, needed: float, most: int) -> list[int]:
    """The best candidate, again and again. Each is judged on what the earlier ones leave."""
    energy = features.square().mean(0)
    residual = above.residual
    new = features - above.explained(features)
    chosen = list[int]()
    while len(chosen) < min(most, features.shape[1]):
        each = unbiased_gains(new, residual, energy)
        each[chosen] = 0
        if not each.max() > needed:
            break
        chosen.append(int(each.argmax()))
        along = functional.normalize(new[:, chosen[-1:]], dim=0)
        new = new - along @ (along.T @ new)
    return chosen


def _layer_gains(stats: LayerStats) -> Tensor:
    """Those of the features that the parameters q and u would bring."""
    h = stats.inputs
    features = torch.cat([torch.ones_like(h), h], 1) / (1 + h.square()).repeat(1, 2)
    new = features - stats.explained(features)
    # Without the floor, a nearly linear feature would divide one rounding error by another.
    energy = torch.maximum(new.square().mean(0), 0.01 * features.square().mean(0))
    return unbiased_gains(new, stats.residual, energy)
