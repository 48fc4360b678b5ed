"""Continual unsupervised representation learning (Rao et al. 2019): a VAE with a growing mixture.

    loss = sum_k q(k|x) [-log p(x|z_k) + KL(q(z|x,k) || p(z|k))] + KL(q(y|x) || uniform)

Rows that it models poorly get a new component, a clone of the one that suits them best. Just
before, it takes a snapshot, from which half of all later rows are generated.
"""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from fedcl.core.tensors import Tensors, unnest
from fedcl.learners.unsupervised.base import TaskFreeLearner
from fedcl.learners.unsupervised.functional import (
    decode,
    dense,
    encode,
    generated_rows,
    latents,
    noise,
)
from fedcl.methods import Client, Draws, Layout, Passes, Step, fit
from fedcl.models.vae import bernoulli_nll, gaussian, kl_to_prior
from fedcl.objectives.density import Bound

_PARTS = ("cluster.weight", "cluster.bias", "component.weight", "component.bias", "component.prior")
"""The tensors that have one entry per mixture component."""
_QUANTILE = 0.95


class CURL(TaskFreeLearner):
    """Adds a mixture component when its rows surprise it, and rehearses what it generates."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    components: PositiveInt = 20
    """The most mixture components that it can grow. A step costs the same however many are in use,
    so raise it only if all get used."""
    threshold: PositiveFloat | None = None
    """The negative ELBO above which a row is poorly modelled, in nats. By default the one that 95%
    of the rows were under when the last round ended. Lower it to add components sooner."""
    share: Annotated[float, Field(gt=0, le=1)] = 0.4
    """The share of a round's rows that must be poorly modelled for a component to be added. Lower
    it to notice smaller changes."""
    steps: NonNegativeInt = 10
    """The steps of Adam that fit a new component to those rows. Raise it if new components go
    unused."""
    lr: PositiveFloat = 0.01
    """The learning rate of those steps. Lower it if they are unstable."""

    def added_tensors(self, layout: Layout) -> Tensors:
        weight = layout.initial()["posterior.weight"]
        bias = layout.initial()["posterior.bias"]
        standard = torch.zeros_like(bias)
        standard[len(bias) // 2 :] = standard.new_ones(()).expm1().log()  # a deviation of 1
        first = (torch.zeros_like(weight[0]), bias.new_zeros(()), weight, bias, standard)
        stacked = [torch.stack([value] * self.components) for value in first]
        return dict(zip(_PARTS, stacked, strict=True)) | {
            "component.active": torch.arange(self.components) == 0,
            "component.usage": nn.Buffer(torch.zeros(self.components)),
        }

    def private(self, layout: Layout) -> list[str]:
        # The components take the place of the model's own posterior.
        return [*super().private(layout), "posterior.weight", "posterior.bias"]

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        log_q, bounds, means = _each_component(net, weights, x.flatten(1))
        active = weights["component.active"]
        q = log_q.exp()
        cluster = log_q.argmax(1)
        from_uniform = log_q.masked_fill(~active, 0) + active.to(x.dtype).sum().log()
        code = means.take_along_dim(cluster[:, None, None], 1).squeeze(1)
        return Bound.join((q * (bounds + from_uniform)).sum(1), cluster, code)

    def sample_prior(self, weights: Tensors, random: Draws, count: int) -> Tensor:
        # The Gumbel-max trick draws each component in proportion to its usage.
        usage = weights["component.usage"]
        y = (usage.log() - (-random.uniform(count, len(usage)).log()).log()).argmax(1)
        mean, deviation = gaussian(weights["component.prior"][y])
        return decode(weights, mean + deviation * random.normal(count, latents(weights)))

    def loss(self, step: Step) -> Tensor:
        if not step.inputs:
            return step.loss
        snapshot = unnest("snapshot", step.inputs)
        logits = self.sample_prior(snapshot, step.random, len(step.inputs["batch"]))
        x = generated_rows(step, logits)
        return (step.loss + Bound.split(step.run(x))[0].mean()) / 2

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        x = self.rows(client)
        weights = client.weights
        used = client.steps * _log_q(weights, encode(weights, x)).exp().mean(0)
        client = client.with_weights({"component.usage": weights["component.usage"] + used})
        usual = self.forward(client.net(), weights, x)[:, 0].quantile(_QUANTILE)
        return client.remember(own=client.weights, usual=float(usual))

    def start_round(self, client: Client) -> Client:
        x = self.rows(client)
        state = client.state
        if "own" not in state or not len(x):
            return client
        bounds = self.forward(client.net(), state["own"], x)[:, 0]
        poor = x[bounds > (self.threshold or state["usual"])]
        if len(poor) < self.share * len(x):
            return client
        client = client.remember(snapshot=state["own"])
        new = int(client.weights["component.active"].sum())
        if new == self.components:
            return client
        grown = [*state.get("grown", []), {"round": client.round, "components": new + 1}]
        return client.with_weights(self._expand(client, poor, new)).remember(grown=grown)

    def _expand(self, client: Client, poor: Tensor, new: int) -> Tensors:
        weights = client.weights
        net = client.net("expansion").train()
        source = torch.arange(self.components, device=poor.device)
        source[new] = _log_q(weights, encode(weights, poor)).exp().sum(0).argmax()
        active = {"component.active": torch.arange(self.components, device=poor.device) <= new}

        def loss(parts: Tensors, x: Tensor) -> Tensor:
            log_q, bounds, _ = _each_component(net, weights | active | parts, x)
            return (bounds[:, new] - log_q[:, new]).mean()

        cloned = {name: weights[name][source] for name in _PARTS}
        return fit(cloned, loss, [poor] * self.steps, self.lr) | active

    def tables(self, client: Client) -> dict[str, list[dict[str, Any]]]:
        return {"components": client.state["grown"]} if "grown" in client.state else {}


def _log_q(weights: Tensors, hidden: Tensor) -> Tensor:
    logits = dense(weights, "cluster", hidden)
    return logits.masked_fill(~weights["component.active"], -torch.inf).log_softmax(1)


def _each_component(net: Passes, weights: Tensors, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By row and component: log q(k|x), the negative ELBO given k, and the posterior's mean."""
    hidden = encode(weights, x)
    heads = torch.einsum("rh,kzh->rkz", hidden, weights["component.weight"])
    mean, deviation = gaussian(heads + weights["component.bias"])
    centre, spread = gaussian(weights["component.prior"])
    logits = decode(weights, mean + deviation * noise(net, weights, x)[:, None])
    from_prior = kl_to_prior((mean - centre) / spread, deviation / spread).sum(2)
    return _log_q(weights, hidden), bernoulli_nll(logits, x[:, None]) + from_prior, mean
