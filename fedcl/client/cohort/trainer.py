"""The one training loop. It steps a cohort; one client at a time is a cohort of one."""

from collections.abc import Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from fedcl.client.cohort.batches import Batch, Plan, batches
from fedcl.client.cohort.deferred import DeferredWeight, pays
from fedcl.client.cohort.graphs import Replay, record_graph, recordable
from fedcl.client.cohort.optimizers import Moments, PlainSGD, optimizer_for
from fedcl.client.cohort.stacking import for_each_client, shapes, stack, unstack
from fedcl.client.cohort.sweep import Sweep
from fedcl.client.method import Method, Step
from fedcl.client.penalty import Penalty
from fedcl.client.site import Site
from fedcl.core.tensors import Tensors, map_tensors

STEP_HOOKS = ("effective", "loss", "gradient")


@dataclass(frozen=True)
class Lesson:
    """All that one client's round of training depends on."""

    weights: Tensors
    plan: Plan
    closed: Tensor | None
    lr: float
    penalty: Penalty
    inputs: list[Tensors]
    """Each method's `step_inputs`."""
    moments: Moments
    key: int
    """Where this client's dropout and its turns with the model's variants begin."""

    def form(self) -> Hashable:
        """Equal for lessons that can be stacked."""
        penalty = self.penalty
        trees = (self.weights, penalty.weight, penalty.slope, penalty.l1, *self.inputs)
        return self.lr, tuple(map(shapes, trees))


@dataclass(frozen=True)
class Outcome:
    weights: Tensors
    moments: Moments
    loss: Tensor
    """The mean task loss of its steps."""


def train(site: Site, methods: Sequence[Method], lessons: Sequence[Lesson]) -> list[Outcome]:
    """Train lessons of one form, which are in order of falling length."""
    cohort = Cohort(site, methods, lessons)
    plans = [lesson.plan for lesson in lessons]
    device = site.layout.device
    graphed = device.type == "cuda" and site.net.batched and not cohort.deferred
    step = Replay(cohort.step, record_graph) if graphed else cohort.step
    with recordable(device) if graphed else nullcontext():
        for batch in batches(site, plans, [lesson.closed for lesson in lessons]):
            step(batch)
    steps = [plan.steps for plan in plans]
    return [
        Outcome(lesson.weights | weights, moments, loss / taken)
        for lesson, weights, moments, loss, taken in zip(
            lessons,
            unstack(cohort.result(), len(lessons)),
            cohort.optimizer.moments(steps),
            cohort.losses,
            steps,
            strict=True,
        )
    ]


def foldable(site: Site, methods: Sequence[Method], penalty: Penalty) -> list[str]:
    """The tensors whose step is folded into the weight-gradient product."""
    hooked = any(method.overrides(hook) for method in methods for hook in STEP_HOOKS)
    if (
        hooked
        or site.training.precision == "bfloat16"
        or optimizer_for(site.training) is not PlainSGD
    ):
        return []
    return [
        name
        for weight, names in site.net.dense.items()
        if weight not in site.layout.alive and not names & penalty.l1.keys()
        for name in sorted(names)
    ]


def deferrable(site: Site, folded: list[str], penalty: Penalty, rows: int) -> list[str]:
    """The folded weights that are cheaper as factors, for a round of `rows` rows."""
    return [
        name
        for name in site.net.simple_dense
        if name in folded and pays(site.layout.initial()[name], rows)
        if name not in penalty.weight and name not in penalty.slope
    ]


class Cohort:
    """Stacked clients. Every tensor here has a leading client axis."""

    def __init__(self, site: Site, methods: Sequence[Method], lessons: Sequence[Lesson]) -> None:
        self.site, self.methods = site, methods
        layout, first = site.layout, lessons[0]
        self.hooks = {
            hook: [m for m, method in enumerate(methods) if method.overrides(hook)]
            for hook in STEP_HOOKS
        }
        self.folded = foldable(site, methods, first.penalty)
        self.tapped = frozenset(self.folded) & frozenset(site.net.dense)
        rows = first.plan.steps * max(lesson.plan.rows.index.shape[1] for lesson in lessons)
        self.deferred = {
            name: DeferredWeight(first.weights[name], len(lessons), rows)
            for name in deferrable(site, self.folded, first.penalty, rows)
            if all(lesson.weights[name] is first.weights[name] for lesson in lessons)
        }
        self.penalised = [n for n in self.folded if n in first.penalty.weight | first.penalty.slope]
        unchanged = layout.fixed.union(self.deferred)
        self.changing = {
            name: torch.stack([lesson.weights[name] for lesson in lessons])
            for name in first.weights
            if name not in unchanged
        }
        self.weights = self.changing | stack(
            [{name: lesson.weights[name] for name in unchanged} for lesson in lessons]
        )
        self.trained = {n: t for n, t in self.changing.items() if n not in layout.buffers}
        self.optimizer = optimizer_for(site.training)(
            site.training, first.lr, self.trained, [lesson.moments for lesson in lessons]
        )
        self.penalty = Penalty(
            **{
                term: stack([getattr(lesson.penalty, term) for lesson in lessons])
                for term in vars(first.penalty)
            }
        )
        self.inputs = [stack([own.inputs[m] for own in lessons]) for m in range(len(methods))]
        self.keys = torch.tensor([own.key % 2**30 for own in lessons], dtype=torch.int32)
        self.keys = self.keys.to(layout.device)
        self.losses = torch.zeros(len(lessons), dtype=layout.dtype, device=layout.device)
        self.running = self.losses
        self._narrow(len(lessons))

    def result(self) -> Tensors:
        return self.changing | {name: own.weights() for name, own in self.deferred.items()}

    def _narrow(self, width: int) -> None:
        self.width = width
        parts = self.weights, self.trained, self.penalty, self.inputs, self.keys, self.running
        narrowed = map_tensors(lambda tensor: tensor[:width], parts)
        self.weights, self.trained, self.penalty, self.inputs, self.keys, self.running = narrowed
        self.leaves = {
            name: tensor.detach().requires_grad_()
            for name, tensor in self.trained.items()
            if name not in self.folded
        }
        self.weights |= self.leaves

    def step(self, batch: Batch) -> None:
        if batch.width < self.width:
            self._narrow(batch.width)
        loss, sweep = self._forward(batch)
        wanted = [*self.leaves.values(), *(tap.edge for tap in sweep.taps)]
        found = torch.autograd.grad(loss.sum(), wanted, allow_unused=True)  # type: ignore[arg-type]
        with torch.no_grad():
            gradients = {
                name: self.penalty.add_gradient(
                    name, theta, torch.zeros_like(theta) if gradient is None else gradient
                )
                for (name, theta), gradient in zip(self.leaves.items(), found, strict=False)
            }
            for m in self.hooks["gradient"]:
                gradients = for_each_client(
                    self.methods[m].gradient, self.width, gradients, self.weights, self.inputs[m]
                )
            self.optimizer.step(self.trained, gradients)
            if isinstance(self.optimizer, PlainSGD):
                for name in self.penalised:
                    self.optimizer.step_penalty(name, self.trained[name], self.penalty)
                for tap, delta in zip(sweep.taps, found[len(self.leaves) :], strict=True):
                    if delta is not None:
                        self.optimizer.step_dense(
                            self.trained, tap, delta, self.deferred.get(tap.weight)
                        )

    def _forward(self, batch: Batch) -> tuple[Tensor, Sweep]:
        site, weights, grid = self.site, self.weights, batch.share.shape
        for m in self.hooks["effective"]:
            hook = self.methods[m].effective
            weights = weights | for_each_client(hook, self.width, weights, self.inputs[m])
        variants = site.layout.model.variants
        sweep = Sweep(
            weights,
            training=True,
            real=batch.share.sign() if batch.padded else None,
            keys=self.keys,
            variant=self.keys % variants if variants > 1 else 0,
            tapped=self.tapped,
            deferred=self.deferred,
        )
        if site.training.precision == "bfloat16":
            with torch.autocast(batch.x.device.type, torch.bfloat16, cache_enabled=False):
                outputs = site.net(sweep, batch.x).to(batch.x.dtype)
        else:
            outputs = site.net(sweep, batch.x)
        if site.net.drops or variants > 1:
            self.keys += 1
        if batch.closed is not None:
            outputs = (outputs.unflatten(0, grid) + batch.closed).flatten(0, 1)
        loss = (site.objective.losses(outputs, batch.x, batch.y).view(grid) * batch.share).sum(1)
        self.running += loss.detach()
        for m in self.hooks["loss"]:
            rows = [tensor.unflatten(0, grid) for tensor in (batch.x, batch.y, outputs)]
            term = partial(_loss_term, self.methods[m])
            loss = loss + for_each_client(
                term, self.width, self.weights, self.inputs[m], *rows, batch.share
            )
        return loss, sweep


def _loss_term(method: Method, weights: Tensors, inputs: Tensors, *rows: Tensor) -> Tensor:
    term = method.loss(Step(weights, inputs, *rows))
    return rows[-1].new_zeros(()) if term is None else term
