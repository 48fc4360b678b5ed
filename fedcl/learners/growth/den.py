"""Dynamically expandable networks (Yoon et al. 2018). The first task trains with an L1 penalty.
Each later one goes through:

    selective retraining   its head alone, then the units that reach it by weights that are not 0
    expansion              if loss > tolerance, new units under a group lasso; unused ones go again
    splitting              a unit with |w - w_old| > drift reverts, and a copy takes its place
    retraining             loss + (lambda / 2) |W - W_old|^2

A task is scored with the units that there were when it ended.
"""

import math
from collections.abc import Callable
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fedcl.core.tensors import Tensors
from fedcl.learners.growth.base import Widening
from fedcl.learners.growth.chain import Chain, random_units
from fedcl.methods import Client, Frozen, Sample, Step
from fedcl.methods.eager import Adam
from fedcl.methods.growth import corner, overlay


class DEN(Widening):
    """Retrains the units that a task needs, and adds units where those do not suffice or drift."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    stores: ClassVar[str] = "its weights at the last task's end, and each task's widths"
    needs_task_labels: ClassVar[bool] = True

    units: NonNegativeInt = 16
    """How many units an expansion tries in each hidden layer. Raise it if new tasks are learned
    poorly."""
    tolerance: NonNegativeFloat = 0.01
    """The mean loss above which the network expands (tau in the paper). Raise it to expand less
    often."""
    sparsity: NonNegativeFloat = 1e-5
    """The L1 penalty, as the amount by which each weight moves towards 0 after each step. Raise it
    so that a task retrains fewer units."""
    group_sparsity: NonNegativeFloat = 0.1
    """The group lasso, as the share of a full step by which a new unit's weights shrink. Raise it
    to keep fewer new units."""
    drift: NonNegativeFloat = 0.05
    """How far a unit's incoming weights may move before it is split (sigma in the paper). Lower it
    to split more units and forget less."""
    splits: NonNegativeInt = 10
    """The most units that a task splits in each layer. Lower it to bound growth."""
    stiffness: NonNegativeFloat = 0.5
    """The weight of the pull towards the last task's weights (lambda in the paper). Raise it to
    forget less."""
    steps: PositiveInt = 150
    """The steps of expansion and of retraining at a task's end. The head alone gets a tenth. Raise
    it if the loss is still falling when they end."""
    lr: PositiveFloat = 0.003
    """Adam's learning rate in those steps. Lower it if their loss is unstable."""

    def common(self, client: Client) -> Tensors:
        # Clients prune and split different units, so those that they add do not correspond.
        initial = client.layout.initial()
        return {name: client.weights[name][corner(first.shape)] for name, first in initial.items()}

    def start_round(self, client: Client) -> Client:
        if client.practised or "old" not in client.state:
            return client
        chain = self.chain(client.layout)
        rows = self._rows(client)
        outputs = client.outputs([client.position])
        free = {f"{chain.head}.weight": outputs[:, None], f"{chain.head}.bias": outputs}
        steps = math.ceil(self.steps / 10)
        weights = self._train(client, client.weights, free, rows, steps=steps)
        return client.with_weights(weights).remember(unselected=unselected(chain, weights, outputs))

    def frozen(self, client: Client) -> Frozen:
        head = self.chain(client.layout).head
        ended = len(client.state.get("widths", []))
        past = client.outputs(range(ended)) & ~client.outputs(range(ended, client.position + 1))
        masks: Tensors = client.state.get("unselected", {})
        return masks | {f"{head}.weight": past[:, None], f"{head}.bias": past}

    def after_step(self, step: Step, gradients: Tensors, moved: Tensors) -> Tensors:
        kernels = [name for name in gradients if name.endswith(".weight")]
        return {name: functional.softshrink(moved[name], self.sparsity) for name in kernels}

    def end_task(self, client: Client) -> Client:
        chain = self.chain(client.layout)
        weights = client.weights
        if client.practised and "old" in client.state:
            rows = self._rows(client)
            old = client.state["old"]
            if float(chain.losses(weights, rows[:2048]).mean()) > self.tolerance:
                weights = self._expand(client, rows)
            outputs = client.outputs([client.position])
            for layer in reversed(chain.hidden):
                room = self.room(client.with_weights(weights), layer)
                most = min(self.splits, room)
                weights = split(chain, weights, old, layer, outputs, drift=self.drift, most=most)
            free = self._free(client, weights)
            weights = self._train(client, weights, free, rows, steps=self.steps, old=old)
        if client.practised:
            hidden = [f"{layer}.{part}" for layer in chain.hidden for part in ("weight", "bias")]
            client = client.with_weights(weights).remember(old={n: weights[n] for n in hidden})
        widths = [*client.state.get("widths", []), chain.widths(weights)]
        return self.record(client.remember(widths=widths, unselected={}))

    def task_weights(self, client: Client, position: int) -> Tensors | None:
        chain = self.chain(client.layout)
        ended = client.state.get("widths", [])
        if position >= len(ended):
            return {} if position == client.position else None
        weights = client.weights
        for layer, width in zip(chain.hidden, ended[position], strict=True):
            weights = chain.keep(weights, layer, slice(width))
        return weights

    def _rows(self, client: Client) -> Sample:
        size = client.training.batch_size
        return client.examples(None if size == "full" else 2 * self.steps * size)

    def _free(self, client: Client, weights: Tensors) -> Tensors:
        """All entries but those of other tasks' outputs."""
        head = self.chain(client.layout).head
        outputs = client.outputs([client.position])
        free = {name: torch.ones_like(t, dtype=torch.bool) for name, t in weights.items()}
        free[f"{head}.weight"][~outputs] = False
        free[f"{head}.bias"] = outputs
        return free

    def _expand(self, client: Client, rows: Sample) -> Tensors:
        chain = self.chain(client.layout)
        weights = client.weights
        draw = client.generator("new units")
        widths = chain.widths(weights)
        for layer in chain.hidden:
            like = weights[f"{layer}.weight"]
            count = min(self.units, self.room(client, layer))
            weights = chain.widen(weights, layer, random_units(count, like.shape[1], draw, like))
        free = self._free(client, weights)
        for name, before in client.weights.items():
            free[name][corner(before.shape)] = False

        def shrink(trained: Tensors) -> None:
            for layer, width in zip(chain.hidden, widths, strict=True):
                weight = trained[f"{layer}.weight"][width:]
                bias = trained[f"{layer}.bias"][width:]
                threshold = self.group_sparsity * self.lr * weight.shape[1] ** 0.5
                norm = weight.norm(dim=1).hypot(bias)
                factor = torch.where(norm > threshold, 1 - threshold / norm, 0)
                weight *= factor[:, None]
                bias *= factor

        weights = self._train(client, weights, free, rows, steps=self.steps, shrink=shrink)
        for layer, width in zip(chain.hidden, widths, strict=True):
            used = weights[f"{layer}.weight"].any(1) | (weights[f"{layer}.bias"] != 0)
            used[:width] = True
            weights = chain.keep(weights, layer, used)
        return weights

    def _train(
        self,
        client: Client,
        weights: Tensors,
        free: Tensors,
        rows: Sample,
        *,
        steps: int,
        old: Tensors | None = None,
        shrink: Callable[[Tensors], None] | None = None,
    ) -> Tensors:
        """Adam on the `free` entries. Sparsity is a step of its own, so that it gives exact 0s."""
        chain = self.chain(client.layout)
        size = client.training.batch_rows(len(rows))
        trained = {name: weights[name].clone().requires_grad_() for name in free}
        partial = [name for name, mask in free.items() if not mask.all()]
        adam = Adam(trained.values(), self.lr)
        for batch in rows.batches(size, steps, client.generator("den batches")):
            with torch.enable_grad():
                loss = chain.losses(weights | trained, batch).mean()
                found = torch.autograd.grad(loss, list(trained.values()))
                gradients = dict(zip(trained, found, strict=True))
            with torch.no_grad():
                for name, anchor in (old or {}).items():
                    both = corner(anchor.shape)
                    gradients[name][both].add_(trained[name][both] - anchor, alpha=self.stiffness)
                for name, theta in trained.items():
                    theta.grad = gradients[name].contiguous()
                adam.step()
                for name, theta in trained.items():
                    if name.endswith(".weight"):
                        theta.copy_(functional.softshrink(theta, self.sparsity))
                    if name in partial:
                        torch.where(free[name], theta, weights[name], out=theta)
                if shrink is not None:
                    shrink(trained)
        return weights | {name: theta.detach() for name, theta in trained.items()}


def unselected(chain: Chain, weights: Tensors, outputs: Tensor) -> Tensors:
    """The hidden layers' entries that lie outside the part that reaches `outputs`."""
    masks: Tensors = {}
    reached = weights[f"{chain.head}.weight"][outputs].any(0).bool()
    for layer in reversed(chain.hidden):
        below = weights[f"{layer}.weight"][reached].any(0).bool() | (layer == chain.layers[0])
        masks |= {f"{layer}.weight": ~(reached[:, None] & below), f"{layer}.bias": ~reached}
        reached = below
    return masks


def split(
    chain: Chain,
    weights: Tensors,
    old: Tensors,
    layer: str,
    outputs: Tensor,
    *,
    drift: float,
    most: int,
) -> Tensors:
    """Reverts the units of `layer` that drifted furthest. Their copies take over the connections
    to what is new above: added units, or the task's `outputs`."""
    names = {part: f"{layer}.{part}" for part in ("weight", "bias")}
    anchor = old[names["weight"]]
    above = f"{chain.after(layer)}.weight"
    moved = (weights[names["weight"]][corner(anchor.shape)] - anchor).norm(dim=1)
    count = min(most, int((moved > drift).sum()))
    which = moved.argsort(descending=True, stable=True)[:count]
    new = outputs
    if above in old:
        new = torch.arange(len(weights[above]), device=outputs.device) >= len(old[above])
    taken = weights[above][:, which] * new[:, None]
    changed = {above: weights[above].index_add(1, which, -taken)}
    for name in names.values():
        changed[name] = weights[name].index_copy(0, which, overlay(weights[name], old[name])[which])
    copies = {part: weights[name][which] for part, name in names.items()}
    return chain.widen(weights | changed, layer, copies, taken)
