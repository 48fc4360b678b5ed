"""Rehearsal from class means that were already released, after FeTrIL (Petit et al. 2023).

client:  trains as under FedAvg, and also sends each class's count and the sum of its inputs
server:  pools those into a mean for each class, of the earlier tasks and of the current one
step:    some rows (x, y) stand in for an earlier class c, as x - current mean of y + past mean of c

No row is kept, and none is read after its task. So under privacy an old task spends nothing more.
FeTrIL moves frozen features to train a head. This moves the inputs, and trains the whole model.

A model could tell old classes from new by the noise in their means alone. So the current mean is
split into two independent estimates, m + e and m - e, and every row is moved from one to another.
"""

import math
from typing import Annotated, ClassVar, Self

import torch
from pydantic import Field, PrivateAttr
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.shared.requirements import refuse_tokens
from fedcl.methods import Client, Draws, Layout, Method, Server, Training, Update, Visit
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean
from fedcl.methods.capabilities import has
from fedcl.methods.strategy import mismatch
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.sums import ReleasesSums, row_weights
from fedcl.strategies.base import Strategy
from fedcl.strategies.shared import class_sums
from fedcl.strategies.shared.class_sums import CLASS_SUMS

MEANS = "means"
_COUNT = 0.25
_LENGTH = 0.25
_INPUTS = math.sqrt(1 - _COUNT**2 - _LENGTH**2)
"""A row adds its inputs, a count and its length with these weights. Their squares add up to 1."""
_OCTAVES = 4
"""A row's length is told within so many doublings of the radius."""
_ROOM = 1.3
"""Inputs are clipped to so many times their usual length."""
_SIGNIFICANT = 4
"""A class is taken to have rows if its count is so many deviations of the noise."""
_LEAST_KEPT = 0.1


class MeanReplay(ReleasesSums, SummingStrategy, Strategy):
    """Averages the weights. Clients keep old classes by moving new rows to those classes' means."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    schedules: ClassVar[tuple[str, ...]] = ("sync",)
    in_step: ClassVar[bool] = True
    generative: ClassVar[bool] = True
    reveals: ClassVar[str] = "its weights, and each class's number of rows and mean input"

    share: Annotated[float, Field(gt=0, le=0.5)] = 0.3
    """Under privacy, the share of the budget for the means. Raise it if inputs have many values."""

    _mechanism: Mechanism | None = PrivateAttr(None)

    @property
    def sums_share(self) -> float:
        return self.share

    def with_noise(self, mechanism: Mechanism) -> Self:
        private = self.model_copy()
        private._mechanism = mechanism
        return private

    def review(self, layout: Layout, training: Training) -> list[str]:
        refusal = f"'{self.kind}' works on classes. Use 'fedavg'."
        layout.objective.require_classes(refusal, "strategy")
        refuse_tokens(self.kind, layout, "strategy")
        if layout.catalog.setting == "task":
            raise InputError(f"'{self.kind}' needs tasks that share one head", "tasks.setting")
        if training.class_weights != "none":
            raise InputError(f"'{self.kind}' changes rows' labels", "training.class_weights")
        return []

    def refuses(self, other: Method) -> str | None:
        if has(other, "positions", "recast") or other.rehearses or other.masks_past_classes:
            return "each has its own way to bring back earlier classes. Use one of them alone."
        return None

    # The client

    def receive(self, client: Client, payload: Payload) -> Client:
        return super().receive(client, payload).remember(means=dense(payload, MEANS))

    def step_inputs(self, client: Client) -> Tensors:
        means: Tensors = client.state.get("means", {})
        if not means:
            return {}
        rows = means["past_rows"] * client.outputs(range(client.position + 1))
        kept = max(1 / (client.position + 1), _LEAST_KEPT) if rows.any() else 1
        chances = (1 - kept) * rows.cumsum(0) / rows.sum().clamp_min(1e-12)
        draw = generator(client.context.seed, "offsets of the means")
        offsets = torch.from_numpy(draw.standard_normal(means["past"].shape)).to(rows)
        apart = {name: offsets * means[f"{name}_noise"][:, None] for name in ("past", "current")}
        return {
            "chances": chances,
            "radius": means["radius"],
            "has_mean": means["current_rows"] > 0,
            "origin": means["current"] + apart["current"],
            "current": means["current"] - apart["current"],
            "past": means["past"] - apart["past"],
        }

    def recast(self, inputs: Tensors, x: Tensor, y: Tensor, random: Draws) -> tuple[Tensor, Tensor]:
        """Until a row's own class has a mean, noise takes the place of the row's deviation."""
        if not inputs:
            return x, y
        flat = x.flatten(1)
        chances = inputs["chances"]
        drawn = (random.uniform(len(y))[:, None] >= chances).sum(1)
        stands_in = drawn < len(chances)
        other = drawn.clamp_max(len(chances) - 1)
        noise = random.normal(*flat.shape) * inputs["radius"] / (2 * math.sqrt(flat.shape[1]))
        deviation = flat - inputs["origin"][y]
        old = inputs["past"][other] + deviation.where(inputs["has_mean"][y, None], noise)
        moved = torch.where(stands_in[:, None], old, inputs["current"][y] + deviation)
        return moved.view(x.shape), torch.where(stands_in, other, y)

    @torch.no_grad()
    def reply(self, client: Client) -> tuple[Client, Payload]:
        rows = client.examples()
        scaled = rows.x.flatten(1) / client.state["means"]["radius"]
        lengths = scaled.norm(dim=1, keepdim=True)
        octaves = (lengths.log2() / _OCTAVES).clamp(-1, 1)
        parts = _INPUTS * scaled / lengths.clamp_min(1), _COUNT + 0 * lengths, _LENGTH * octaves
        values = torch.cat(parts, 1) * row_weights(self._mechanism, client)[:, None]
        values = values.where(lengths.isfinite(), 0)
        sums = class_sums.by_class(values, rows.y, client.layout.catalog.outputs)
        if mechanism := self._mechanism:
            mechanism.randomness("means", client.id, client.round).add_noise(sums, self._deviation)
        return client.remember(means={}), {WEIGHTS: client.shared, CLASS_SUMS: {CLASS_SUMS: sums}}

    # The server

    def send(self, server: Server, visit: Visit) -> Payload:
        layout = server.model_layout
        past, current = self._totals(server)
        means = {"radius": past.new_tensor(_radius(server))}
        for name, totals in {"past": past, "current": current}.items():
            rows, _, variance = totals[:, -3:].T
            is_real = _has_rows(totals)
            means[f"{name}_rows"] = (rows / rows.abs().sum()).where(is_real, 0)
            means[f"{name}_noise"] = (variance.sqrt() / rows).where(is_real, 0)
            means[name] = (totals[:, :-3] / rows[:, None]).where(is_real[:, None], 0)
        return {WEIGHTS: server.weights, MEANS: {n: t.to(layout.dtype) for n, t in means.items()}}

    def fault(self, server: Server, payload: Payload) -> str | None:
        wanted = {CLASS_SUMS: _blank(server.model_layout, 2).to(server.model_layout.dtype)}
        if found := mismatch(payload.get(CLASS_SUMS, {}), wanted):
            return f"in its '{CLASS_SUMS}', {found}"
        return super().fault(server, payload)

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        sums = dense(update.payload, CLASS_SUMS)[CLASS_SUMS].double()
        added = {CLASS_SUMS: sums, "uploads": sums.new_ones(())}
        per_row = {name: value / update.examples for name, value in added.items()}
        return update.weights | nest(MEANS, per_row), update.examples

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        """A round counts by how little noise it has, which grows with its radius."""
        sums = unnest(MEANS, total.sums())
        inputs, counts, octaves = sums[CLASS_SUMS].tensor_split([-2, -1], 1)
        radius = _radius(server)
        rows = counts / _COUNT
        variance = sums["uploads"] * (self._deviation / _COUNT) ** 2
        weight = radius**-2
        variances = variance * rows.new_tensor([weight, (_COUNT / _INPUTS) ** 2])
        added = [inputs * radius / _INPUTS, rows, variances.expand(len(rows), -1)]
        past, current = self._totals(server)
        seen = server.state.get("seen", 0.0) + float(rows.sum())
        length = float(octaves.sum()) * _OCTAVES / _LENGTH + float(rows.sum()) * math.log2(radius)
        weights = {n: t for n, t in total.result(server.weights).items() if n in server.weights}
        return server.with_weights(weights).remember(
            position=server.position,
            past=past,
            current=current + weight * torch.cat(added, 1),
            seen=seen,
            lengths=server.state.get("lengths", 0.0) + length,
            variance=server.state.get("variance", 0.0) + float(variance) * len(rows),
        )

    @property
    def _deviation(self) -> float:
        mechanism = self._mechanism
        return mechanism.sums_noise_by_step / math.sqrt(mechanism.steps) if mechanism else 0.0

    def _totals(self, server: Server) -> tuple[Tensor, Tensor]:
        """Of the earlier tasks and of this one, by class: the weighted sum of the inputs, that of
        the rows, and the variances of the two. An extended run may have further classes."""
        blank = _blank(server.model_layout, 3)
        past, current = (
            class_sums.added({name: server.state.get(name, blank)}, {name: blank})[name]
            for name in ("past", "current")
        )
        is_new_task = server.state.get("position", server.position) != server.position
        if is_new_task:  # A class that a task lacked has had only noise from it.
            return past + current * _has_rows(current)[:, None], blank
        return past, current


def _has_rows(totals: Tensor) -> Tensor:
    rows, variance, _ = totals[:, -3:].T
    has_rows: Tensor = rows > _SIGNIFICANT * variance.sqrt()
    return has_rows


def _blank(layout: Layout, further: int) -> Tensor:
    shape = layout.catalog.outputs, math.prod(layout.catalog.input_shape) + further
    return torch.zeros(shape, dtype=torch.float64, device=layout.device)


def _radius(server: Server) -> float:
    """The length to which inputs are clipped. It is that of standardised ones until enough rows
    have told their own."""
    seen = server.state.get("seen", 0.0)
    if seen <= _SIGNIFICANT * _OCTAVES * math.sqrt(server.state.get("variance", 0.0)):
        return _ROOM * math.sqrt(math.prod(server.model_layout.catalog.input_shape))
    return float(_ROOM * 2 ** (server.state["lengths"] / seen))
