"""DP-SGD (Abadi et al. 2016): step along (sum of clipped gradients + noise) / expected batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.methods import Passes
from fedcl.methods.context import Rows
from fedcl.methods.draws import draw_keys, hashed
from fedcl.methods.passes import Forward
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.randomness import Randomness
from fedcl.training.batches import Batch, BatchPlan
from fedcl.training.cohort import Cohort
from fedcl.training.context import TrainingContext
from fedcl.training.forward_context import ForwardContext
from fedcl.training.gradients import GradientSource, RoundRows, StepGradients
from fedcl.training.hooks import StepBatch
from fedcl.training.per_example import RowGradients
from fedcl.training.spec import TrainSpec

CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 2 << 30}
"""A batch goes through the model in parts whose activations and gradients take about this much."""


@dataclass(frozen=True, kw_only=True)
class PoissonPlan(BatchPlan):
    """A round in which each step draws each row independently."""

    drawn: Indices
    """How many rows each step has drawn. A step that has none is planned with one of padding."""
    expected: int
    """The size of batch that a step's sum is divided by."""
    random: Randomness
    sizes: Indices
    """By step, the rows of each group that it has drawn. They lie one group after another."""


class PoissonSample(NamedTuple):
    """The rows that a round's steps have drawn."""

    among: Rows
    steps: Indices
    """The step of each drawn row."""
    places: Indices
    """The place of each drawn row in `among`."""
    sizes: Indices
    """As in `PoissonPlan`."""


class DpSgd(GradientSource):
    """Rows reach the weights only through the noisy sum of their clipped gradients.

    Penalties, the optimiser and the hooks after the loss see that sum, and never a row.
    """

    takes_shortcuts = False

    def __init__(self, cohort: Cohort, specs: Sequence[TrainSpec]) -> None:
        super().__init__(cohort, specs)
        net = cohort.context.net
        layout = cohort.context.layout
        self._mechanism = _mechanism(cohort.context)
        self._plans = [cast(PoissonPlan, spec.plan) for spec in specs]
        drawn = np.stack([plan.drawn for plan in self._plans], 1)
        self._drawn_by_step = iter(torch.from_numpy(drawn).to(layout.device))

        dense = {weight: names for weight, names in net.dense.items() if weight not in layout.alive}
        layers = dense | net.convolutions
        self._tapped = frozenset(layers)
        self._spread = cohort.trained.keys() - frozenset().union(*layers.values())
        """The tensors that are in no tapped layer, so that each row needs a copy of them."""

        formed = cohort.trained.keys() - (net.simple_dense.keys() & self._tapped)
        row_bytes = 2 * net.row_bytes + sum(layout.initial()[name].nbytes for name in formed)
        fitting = CHUNK_BYTES[layout.device.type] // (row_bytes * cohort.width)
        self._chunk_rows = max(1, fitting) if net.batched else 1

    @classmethod
    def plan(cls, context: TrainingContext, given: RoundRows) -> tuple[BatchPlan, int]:
        """A client without rows takes the same steps on noise alone, to look like any other."""
        mechanism = _mechanism(context)
        random = mechanism.randomness("steps", *given.place)
        sample = cls._sample(context, given, mechanism, random)
        rows = sample.among
        drawn = np.bincount(sample.steps, minlength=mechanism.steps)
        grid = padded_lines(sample.places, drawn)

        client, _, _ = given.place
        order = context.roster.orders[client]
        if not len(rows):
            rows = Rows(np.zeros(1, np.int64), np.full(1, order[given.position]))
        tasks = {order[position] for position in given.positions}
        plan = PoissonPlan(
            rows=rows[grid],
            counts=np.maximum(drawn, 1),
            skipped=0,
            drawn=drawn,
            expected=mechanism.expected(len(tasks)),
            random=random,
            sizes=sample.sizes,
        )
        # One more row moves others in their batch, so dropout's draws must be secret too.
        return plan, random.key()

    @staticmethod
    def _sample(
        context: TrainingContext, given: RoundRows, mechanism: Mechanism, random: Randomness
    ) -> PoissonSample:
        steps, places = draw_units(len(given.rows), mechanism, random)
        return PoissonSample(given.rows, steps, places, np.empty((mechanism.steps, 0), np.int64))

    def gradients(self, batch: Batch) -> StepGradients:
        cohort = self.cohort
        size = batch.share.shape[1]
        drawn = next(self._drawn_by_step)
        real = torch.arange(size, device=drawn.device) < drawn[:, None]
        rows = {
            "x": batch.x.unflatten(0, real.shape),
            "y": batch.y.unflatten(0, real.shape),
            "share": real.to(batch.share.dtype),
            "key": hashed(draw_keys(cohort.keys, 0), size),
        }
        if batch.closed is not None:
            rows["closed"] = batch.closed.expand(-1, size, *batch.closed.shape[2:])

        total = {name: torch.zeros_like(theta) for name, theta in cohort.trained.items()}
        self._add_clipped(total, rows, drawn)
        # A share of the noise is added by the strategy, which then lets the server divide the sum.
        if not self._mechanism.is_distributed:
            self._add_noise_and_divide(total)
        return StepGradients(
            of_leaves=[total[name] for name in cohort.leaves],
            step_batch=self._without_rows(rows) if cohort.hooks.any else None,
        )

    def _add_clipped(self, total: Tensors, rows: Tensors, drawn: Tensor) -> None:
        for chunk in self._chunks(rows):
            is_real = chunk["share"] > 0
            self._row_gradients(chunk, drawn).add_clipped(total, is_real, self._mechanism.clip)

    def _add_noise_and_divide(self, total: Tensors) -> None:
        for client, plan in enumerate(self._plans):
            for summed in total.values():
                plan.random.add_noise(summed[client], self._mechanism.deviation)
                summed[client] /= plan.expected

    def _chunks(self, rows: Tensors) -> Iterator[Tensors]:
        for start in range(0, rows["share"].shape[1], self._chunk_rows):
            stop = start + self._chunk_rows
            yield {name: values[:, start:stop] for name, values in rows.items()}

    def _row_gradients(self, rows: Tensors, drawn: Tensor) -> RowGradients:
        cohort = self.cohort
        context = cohort.context
        grid = rows["share"].shape
        x = rows["x"].flatten(0, 1)
        y = rows["y"].flatten(0, 1)
        copies = {
            name: cohort.trained[name].repeat_interleave(grid[1], 0).requires_grad_()
            for name in sorted(self._spread)
        }
        # A model could write what it has seen to a buffer, so it gets copies that are thrown away.
        constant = {
            name: tensor[:1].clone() if name in context.layout.buffers else tensor[:1]
            for name, tensor in cohort.weights.items()
        }
        ctx = ForwardContext(
            constant | cohort.trained | copies,
            training=True,
            keys=rows["key"].flatten(),
            tapped=self._tapped,
        )
        bare = context.net(ctx, x).unflatten(0, grid)
        outputs = bare + rows["closed"] if "closed" in rows else bare
        losses = context.objective.losses(outputs.flatten(0, 1), x, y).view(grid)
        loss = losses.where(rows["share"] > 0, 0).sum(1)
        cohort.running_losses += loss.detach().nan_to_num(0, 0) / drawn.clamp_min(1)
        if cohort.hooks.having["loss"]:
            loss = self._hooked_loss(rows | {"outputs": outputs, "bare": bare, "loss": loss})

        wanted = [*copies.values(), *(tap.edge for tap in ctx.taps), *cohort.leaves.values()]
        found = iter(torch.autograd.grad(loss.sum(), wanted, allow_unused=True))  # type: ignore[arg-type]
        gradients = RowGradients()
        for name in copies:
            if (gradient := next(found)) is not None:
                gradients.whole[name] = gradient.unflatten(0, grid)
        gradients.add_taps(ctx.taps, [next(found) for _ in ctx.taps], grid)
        if any(direct is not None for direct in found):
            raise RunError(
                "under privacy a `loss` hook may use the weights only through the step's outputs. "
                "Put a term on the weights themselves in `penalty`."
            )
        return gradients

    def _hooked_loss(self, rows: Tensors) -> Tensor:
        """The sum of the rows' losses, after the methods have added a term for each row."""
        hooks = self.cohort.hooks
        step_batch = self._step_batch(rows)
        for slot in hooks.having["loss"]:
            step_batch = step_batch.with_rows(loss=hooks.call("loss", slot, step_batch))
        return step_batch.rows["loss"]

    def _without_rows(self, rows: Tensors) -> StepBatch:
        """What the hooks after the loss see: a batch of no rows."""
        empty = {name: rows[name][:, :0] for name in ("x", "y", "share")}
        empty["outputs"] = empty["share"]
        empty["loss"] = torch.zeros_like(self.cohort.running_losses)
        return self._step_batch(empty)

    def _step_batch(self, rows: Tensors) -> StepBatch:
        return StepBatch(
            weights=self.cohort.weights,
            inputs=self.cohort.inputs,
            rows=rows | self.cohort.key_and_number(),
            counts=None,
            further_pass=_reusing_outputs,
        )


def draw_units(units: int, mechanism: Mechanism, random: Randomness) -> tuple[Indices, Indices]:
    """The step and the number of each unit that a round's steps draw."""
    chosen = random.poisson_sample(mechanism.steps * units, mechanism.sampling_rate)
    return np.divmod(chosen, max(units, 1))


def padded_lines(values: Indices, counts: Indices) -> Indices:
    """The values in lines of these lengths, each padded with zeros."""
    grid = np.zeros((len(counts), max(counts.max(), 1)), np.int64)
    grid[np.arange(grid.shape[1]) < counts[:, None]] = values
    return grid


def _mechanism(context: TrainingContext) -> Mechanism:
    mechanism = context.resolved.protection.gradient
    assert mechanism is not None
    return mechanism


def _reusing_outputs(weights: Tensors, inputs: list[Tensors], rows: Tensors) -> Forward:
    """Answers a pass over the step's own rows with the outputs that the step has already. A new
    pass would reach the weights around the clipping."""

    def run(net: Passes, given: Tensors, x: Tensor) -> Tensor:
        same = all(given.get(name) is weights[name] for name in net.layout.trainable)
        return rows["bare"] if same and x is rows["x"] else net(given, x)

    return run
