"""The usual gradient sources: a forward and a backward pass over each shuffled batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fedcl.core.randomness import address, generator
from fedcl.core.tensors import Tensors
from fedcl.training.batches import Batch, BatchPlan, plan_batches
from fedcl.training.cohort import Cohort
from fedcl.training.context import TrainingContext
from fedcl.training.forward_context import ForwardContext
from fedcl.training.gradients import GradientSource, RoundRows, StepGradients
from fedcl.training.hooks import StepBatch
from fedcl.training.live import LiveModule
from fedcl.training.net import alone
from fedcl.training.spec import TrainSpec
from fedcl.training.stacking import unstack

Network = Callable[[ForwardContext, Tensor], Tensor]


class Backpropagation(GradientSource):
    """Autograd through the model, for all clients of the cohort at once."""

    takes_shortcuts = True

    @staticmethod
    def plan(context: TrainingContext, given: RoundRows) -> tuple[BatchPlan, int]:
        rows = given.rows if context.capabilities.strategy.trains else given.rows[:0]
        draw = generator(context.seed, "batches", *given.place)
        plan = plan_batches(rows, context.training, context.net.least_rows, draw)
        return plan, address(context.seed, "steps", *given.place)

    def gradients(self, batch: Batch) -> StepGradients:
        cohort = self.cohort
        loss, ctx, step_batch = _forward(cohort, cohort.context.net, batch)
        wanted = [*cohort.leaves.values(), *(tap.edge for tap in ctx.taps)]
        found = torch.autograd.grad(loss.sum(), wanted, allow_unused=True)  # type: ignore[arg-type]
        leaves = len(cohort.leaves)
        return StepGradients(
            of_leaves=found[:leaves], step_batch=step_batch, taps=ctx.taps, deltas=found[leaves:]
        )


class LiveBackpropagation(Backpropagation):
    """`backward` on a real module, for one client with a user's model that is not batched."""

    def __init__(self, cohort: Cohort, specs: Sequence[TrainSpec]) -> None:
        super().__init__(cohort, specs)
        context = cohort.context
        [changing] = unstack(cohort.changing, 1)
        self._module = LiveModule(
            layout=context.layout,
            weights=specs[0].weights,
            changing=changing,
            attributes=specs[0].attributes,
            keyed=context.net.keyed,
        )
        # An `effective` hook computes the weights, which the module's parameters then are not.
        self._network: Network = context.net if cohort.hooks.having["effective"] else self._module

    def gradients(self, batch: Batch) -> StepGradients:
        cohort = self.cohort
        # Methods compute with the real parameters, so that the user's hooks see all of it.
        cohort.weights |= alone(self._module.parameters())
        loss, _, step_batch = _forward(cohort, self._network, batch)
        found = self._module.gradients(loss.sum(), cohort.leaves, batch.x)
        return StepGradients(of_leaves=found, step_batch=step_batch)

    def finish(self) -> Tensors:
        return self._module.finish()


def _forward(
    cohort: Cohort, network: Network, batch: Batch
) -> tuple[Tensor, ForwardContext, StepBatch | None]:
    """Each client's loss with the methods' terms, the pass's context, and what the hooks see."""
    context = cohort.context
    hooks = cohort.hooks
    device = context.layout.device
    grid = batch.share.shape
    step_batch = _step_batch(cohort, batch) if hooks.any else None
    ctx = ForwardContext(
        cohort.weights,
        training=True,
        real=batch.share.sign() if batch.counts else None,
        counts=batch.counts,
        keys=cohort.keys,
        variant=context.layout.variant_of(cohort.keys),
        tapped=cohort.shortcuts.tapped,
        ahead=cohort.shortcuts.ahead,
    )
    if step_batch is not None and hooks.having["forward"]:
        with context.training.products(device):
            outputs, step_batch = hooks.forward(step_batch)
    else:
        ctx.weights = hooks.effective(cohort.weights, cohort.inputs, cohort.width)
        with context.training.products(device):
            outputs = network(ctx, batch.x)
    outputs = outputs.to(batch.x.dtype)
    if batch.closed is not None:
        outputs = (outputs.unflatten(0, grid) + batch.closed).flatten(0, 1)
    row_losses = context.objective.losses(outputs, batch.x, batch.y).view(grid)
    loss = (row_losses * batch.share).sum(1)
    cohort.running_losses += loss.detach()
    if step_batch is not None:
        step_batch = step_batch.with_rows(outputs=outputs.unflatten(0, grid), loss=loss)
        for slot in hooks.having["loss"]:
            with context.training.products(device):
                loss = hooks.call("loss", slot, step_batch)
            step_batch = step_batch.with_rows(loss=loss)
    return loss, ctx, step_batch


def _step_batch(cohort: Cohort, batch: Batch) -> StepBatch:
    grid = batch.share.shape
    rows = {"x": batch.x.unflatten(0, grid), "y": batch.y.unflatten(0, grid), "share": batch.share}
    return StepBatch(
        weights=cohort.weights,
        inputs=cohort.inputs,
        rows=rows | cohort.key_and_number(),
        counts=None if cohort.context.net.takes_padding else batch.counts,
        further_pass=cohort.hooks.whole_pass,
    )
