"""The one training loop. It steps a cohort; one client at a time is a cohort of one."""

import logging
from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors, map_tensors
from fedcl.methods import Penalty
from fedcl.training import lookahead
from fedcl.training.batches import Batch, BatchPlan, batches
from fedcl.training.context import TrainingContext
from fedcl.training.cuda_graphs import Action, GraphedStep, record_graph, recordable
from fedcl.training.deferred import DeferredWeight, Factored
from fedcl.training.forward_context import ForwardContext, Tap
from fedcl.training.hooks import StepBatch, StepHooks
from fedcl.training.live import LiveModule
from fedcl.training.net import alone
from fedcl.training.optimizers import (
    OptimizerState,
    PlainSGD,
    clipped,
    optimizer_for,
    tapped_gradients,
)
from fedcl.training.shortcuts import factorable, foldable
from fedcl.training.stacking import shapes, stack, stack_to_train, unstack

Backward = tuple[Sequence[Tensor | None], list[Tap], StepBatch | None]
"""A step's gradients of the leaves and then deltas of the taps, the taps, and what hooks see."""


@dataclass(frozen=True)
class TrainSpec:
    """All that one client's round of training depends on."""

    weights: Tensors
    plan: BatchPlan
    closed: Tensor | None
    lr: float
    penalty: Penalty
    inputs: list[Tensors]
    """Each method's `step_inputs`."""
    moments: OptimizerState
    key: int
    """Where this client's dropout and its turns with the model's variants begin."""
    held: frozenset[str]
    """Tensors that are frozen whole."""
    masks: Tensors
    """For tensors that are frozen in part, where."""
    attributes: Tensors
    """What a user's model has kept outside its `state_dict`, such as a count of its calls."""

    def form(self) -> Hashable:
        """Equal for specs that can be stacked."""
        penalty = self.penalty
        trees = (self.weights, penalty.weight, penalty.slope, penalty.l1, self.masks, *self.inputs)
        return self.lr, self.held, tuple(map(shapes, trees))

    def cohort(self, context: TrainingContext, specs: Sequence["TrainSpec"]) -> "Cohort":
        """The cohort that trains specs of this kind."""
        return Cohort(context, specs)


@dataclass(frozen=True)
class TrainResult:
    """What one client's round of training has changed."""

    weights: Tensors
    moments: OptimizerState
    loss: Tensor
    """The mean task loss of its steps."""
    inputs: list[Tensors]
    attributes: Tensors


def train(context: TrainingContext, specs: Sequence[TrainSpec]) -> list[TrainResult]:
    """Train clients whose specs have the same `form`, and are in order of falling length."""
    cohort = specs[0].cohort(context, specs)
    plans, closed = [spec.plan for spec in specs], [spec.closed for spec in specs]
    keys, block_rows = [spec.key for spec in specs], lookahead.ROWS if cohort.ahead else 0
    device = context.layout.device
    replayable = context.replayable and cohort.shortcuts and not cohort.deferred
    graphed = device.type == "cuda" and replayable
    step = GraphedStep(cohort.step, partial(_record, context)) if graphed else cohort.step
    with recordable(device) if graphed else nullcontext():
        for batch in batches(context, plans, closed, keys, block_rows):
            step(batch)
    steps = [plan.steps for plan in plans]
    weights, moments = unstack(cohort.result(), len(specs)), cohort.optimizer.moments(steps)
    carried = {m: unstack(own, len(specs)) for m, own in cohort.carried.items()}
    return [
        TrainResult(
            spec.weights | weights[c],
            moments[c],
            loss / steps[c],
            [carried[m][c] if m in carried else own for m, own in enumerate(spec.inputs)],
            cohort.live.finish() if cohort.live else {},
        )
        for c, (spec, loss) in enumerate(zip(specs, cohort.losses, strict=True))
    ]


def _record(context: TrainingContext, action: Action) -> Action | None:
    if not context.replayable:
        return None
    if (play := record_graph(action)) is None:
        context.replayable = False
        logging.getLogger(__name__).warning(
            "A training step waits for the GPU, as code does that reads a tensor's value or makes "
            "a tensor from a list. So steps cannot be replayed as CUDA graphs, which is slower."
        )
    return play


class Cohort:
    """Clients that train as one batch. Every tensor here has a leading client axis."""

    shortcuts: ClassVar[bool] = True
    """Whether steps may be folded into the gradient's product, and replayed as CUDA graphs."""

    def __init__(self, context: TrainingContext, specs: Sequence[TrainSpec]) -> None:
        self.context = context
        layout, first = context.layout, specs[0]
        self.hooks = StepHooks(context)
        self.folded = foldable(context, first.penalty) if self.shortcuts else []
        self.tapped = frozenset(self.folded) & frozenset(context.net.dense)
        size = max(spec.plan.rows.index.shape[1] for spec in specs)
        rows = first.plan.steps * size
        ahead, deferred = factorable(context, self.folded, first.penalty, size, rows)
        self.ahead = {
            name: lookahead.LookaheadWeight([spec.weights[name] for spec in specs])
            for name in ahead
        }
        self.deferred: dict[str, Factored] = {
            name: DeferredWeight(first.weights[name], len(specs), rows)
            for name in deferred
            if all(spec.weights[name] is first.weights[name] for spec in specs)
        }
        self.deferred |= self.ahead
        self.penalised = [n for n in self.folded if n in first.penalty.weight | first.penalty.slope]
        unchanged = layout.fixed.union(self.deferred, first.held)
        kernels = context.net.convolutions if self.shortcuts else ()
        self.changing = {
            name: stack_to_train([spec.weights[name] for spec in specs], name in kernels)
            for name in first.weights
            if name not in unchanged
        }
        self.weights = self.changing | stack(
            [
                {
                    name: (first if name in self.deferred else spec).weights[name]
                    for name in unchanged
                }
                for spec in specs
            ],
            layout.fixed,
        )
        self.trained = {n: t for n, t in self.changing.items() if n not in layout.buffers}
        self.optimizer = optimizer_for(context.training)(
            context.training, first.lr, self.trained, [spec.moments for spec in specs]
        )
        self.penalty = Penalty(
            **{
                term: stack([getattr(spec.penalty, term) for spec in specs])
                for term in vars(first.penalty)
            }
        )
        self.inputs = [stack([own.inputs[m] for own in specs]) for m in range(len(first.inputs))]
        self.carried = {
            m: {name: value.clone() for name, value in self.inputs[m].items()}
            for m in self.hooks.having["after_step"]
        }
        self.inputs = [self.carried.get(m, own) for m, own in enumerate(self.inputs)]
        self.frozen = {
            name: (mask, self.changing[name].clone())
            for name, mask in stack([spec.masks for spec in specs]).items()
        }
        self.number = torch.zeros(1, dtype=torch.int64, device=layout.device)
        self.keys = torch.tensor([own.key % 2**30 for own in specs], dtype=torch.int32)
        self.keys = self.keys.to(layout.device)
        self.losses = torch.zeros(len(specs), dtype=layout.dtype, device=layout.device)
        self.running = self.losses
        self.live = None
        if context.net.live:
            [changing] = unstack(self.changing, 1)
            self.live = LiveModule(
                layout, first.weights, changing, first.attributes, context.net.keyed
            )
        self._narrow(len(specs))

    def result(self) -> Tensors:
        """The tensors that training may have changed, as they are now."""
        changed = {name: own.contiguous() for name, own in self.changing.items()}
        return changed | {name: own.weights() for name, own in self.deferred.items()}

    def _narrow(self, width: int) -> None:
        self.width = width
        self.optimizer.narrow(width)
        parts = self.weights, self.trained, self.penalty, self.inputs, self.keys, self.running
        narrowed = map_tensors(lambda tensor: tensor[:width], parts)
        self.weights, self.trained, self.penalty, self.inputs, self.keys, self.running = narrowed
        self.frozen = map_tensors(lambda tensor: tensor[:width], self.frozen)
        self.leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in self.trained.items()
            if name not in self.folded
        }
        self.weights |= self.leaves

    def step(self, batch: Batch) -> None:
        """Take one optimiser step for each client that has a part in the batch."""
        if batch.width < self.width:
            self._narrow(batch.width)
        self.optimizer.factors = batch.lr_factors
        if batch.block is not None:
            for weight in self.ahead.values():
                weight.open(batch.block)
        found, taps, step_batch = self._backward(batch)
        with torch.no_grad():
            gradients = self._with_penalty(found)
            if step_batch is not None:
                self._hooked_step(step_batch, gradients)
            elif self.folded:
                self._folded_step(gradients, taps, found[len(self.leaves) :])
            else:
                self._update(gradients)
            for name, (mask, kept) in self.frozen.items():
                theta = self.weights[name].detach()
                torch.where(mask, kept, theta, out=theta)
        if (
            step_batch is not None
            or self.context.layout.drops
            or self.context.layout.model.variants > 1
        ):
            self.keys += 1

    def _backward(self, batch: Batch) -> Backward:
        if self.live:  # methods compute with the real parameters, so the user's hooks see it all
            self.weights |= alone(self.live.parameters())
        loss, ctx, step_batch = self._forward(batch)
        found: Sequence[Tensor | None]
        if self.live:
            found = self.live.gradients(loss.sum(), self.leaves, batch.x)
        else:
            wanted = [*self.leaves.values(), *(tap.edge for tap in ctx.taps)]
            found = torch.autograd.grad(loss.sum(), wanted, allow_unused=True)  # type: ignore[arg-type]
        return found, ctx.taps, step_batch

    def _folded_step(
        self, gradients: Tensors, taps: list[Tap], deltas: Sequence[Tensor | None]
    ) -> None:
        optimizer, trained = self.optimizer, self.trained
        if not isinstance(optimizer, PlainSGD):
            tapped = tapped_gradients(taps, deltas)
            return optimizer.step(
                trained, gradients | {n: g for n, g in tapped.items() if n in trained}
            )
        optimizer.step(trained, gradients)
        for name in self.penalised:
            optimizer.step_penalty(name, trained[name], self.penalty)
        for tap, delta in zip(taps, deltas, strict=True):
            if delta is not None:
                optimizer.step_dense(trained, tap, delta, self.deferred.get(tap.weight))
        return None

    def _update(self, gradients: Tensors) -> None:
        if gradients and (most := self.context.training.clip_norm):
            gradients = clipped(gradients, most, {n: mask for n, (mask, _) in self.frozen.items()})
        self.optimizer.step(self.trained, gradients)

    def _with_penalty(self, found: Sequence[Tensor | None]) -> Tensors:
        """As in torch, a tensor that the loss does not depend on gets no step, and so no decay."""
        gradients, penalty = {}, self.penalty
        for (name, theta), gradient in zip(self.leaves.items(), found, strict=False):
            if gradient is None:
                penalised = name in penalty.weight or name in penalty.slope or name in penalty.l1
                if not penalised and not self.hooks.having["gradient"]:
                    if self.live:
                        self.optimizer.missed[name] += 1
                    continue
                gradient = torch.zeros_like(theta)
            gradients[name] = penalty.add_gradient(name, theta, gradient)
        return gradients

    def _hooked_step(self, step_batch: StepBatch, gradients: Tensors) -> None:
        hooks, moved = self.hooks, self.weights | self.trained
        step_batch = replace(
            step_batch, weights=moved, rows=map_tensors(Tensor.detach, step_batch.rows)
        )
        for m in hooks.having["gradient"]:
            gradients = hooks.call("gradient", m, step_batch, gradients)
        if hooks.having["after_step"]:
            step_batch = replace(
                step_batch, weights=moved | map_tensors(Tensor.clone, self.trained)
            )
        self._update(gradients)
        for m in hooks.having["after_step"]:
            unused = self.leaves.keys() - gradients.keys()
            gradients = gradients | {name: torch.zeros_like(moved[name]) for name in unused}
            for name, value in hooks.call("after_step", m, step_batch, gradients, moved).items():
                (self.inputs[m] if name in self.inputs[m] else self.trained)[name].copy_(value)
        self.number += 1

    def _forward(self, batch: Batch) -> tuple[Tensor, ForwardContext, StepBatch | None]:
        context, hooks, grid, step_batch = self.context, self.hooks, batch.share.shape, None
        if hooks.any:
            rows = {
                "x": batch.x.unflatten(0, grid),
                "y": batch.y.unflatten(0, grid),
                "share": batch.share,
            }
            rows |= {"key": self.keys, "number": self.number.expand(self.width)}
            counts = None if context.net.takes_padding else batch.counts
            step_batch = StepBatch(self.weights, self.inputs, rows, counts)
        ctx = ForwardContext(
            self.weights,
            training=True,
            real=batch.share.sign() if batch.counts else None,
            counts=batch.counts,
            keys=self.keys,
            variant=context.layout.variant_of(self.keys),
            tapped=self.tapped,
            deferred=self.deferred,
        )
        own = step_batch is not None and hooks.having["forward"]
        if not own:
            ctx.weights = hooks.effective(self.weights, self.inputs, self.width)
        net = self.live if self.live and not hooks.having["effective"] else context.net
        with context.training.products(context.layout.device):
            if step_batch and own:
                outputs, step_batch = hooks.forward(step_batch)
            else:
                outputs = net(ctx, batch.x)
        outputs = outputs.to(batch.x.dtype)
        if batch.closed is not None:
            outputs = (outputs.unflatten(0, grid) + batch.closed).flatten(0, 1)
        loss = (context.objective.losses(outputs, batch.x, batch.y).view(grid) * batch.share).sum(1)
        self.running += loss.detach()
        if step_batch is not None:
            step_batch = step_batch.with_rows(outputs=outputs.unflatten(0, grid), loss=loss)
            for m in hooks.having["loss"]:
                with context.training.products(context.layout.device):
                    loss = hooks.call("loss", m, step_batch)
                step_batch = step_batch.with_rows(loss=loss)
        return loss, ctx, step_batch
