"""One client's round: take the download, start any new task, train, end the task, and upload.

This is the only caller of a method's hooks outside the training step.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from fedcl.client.state import BeforeTaskEnd, ClientState
from fedcl.core.errors import InputError, RunError
from fedcl.core.randomness import address, generator
from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Frozen, Method, Penalty
from fedcl.methods.context import Effective, Rows
from fedcl.methods.method import returned
from fedcl.network import Payload
from fedcl.training.batches import BatchPlan, balanced, plan_batches, scheduled
from fedcl.training.context import TrainingContext
from fedcl.training.optimizers import OptimizerState
from fedcl.training.private import PoissonBatches, PrivateSpec, plan_poisson
from fedcl.training.trainer import TrainResult, TrainSpec

Place = tuple[int, int, int]
"""A job's place in the run: its client, its round, and the client's earlier jobs in that round."""


class ClientRound:
    """A working copy of one client. The `ClientState` that it was made from stays unchanged."""

    def __init__(
        self, context: TrainingContext, client: int, state: ClientState, round: int = 0
    ) -> None:
        self.context, self.id, self.round = context, client, round
        capabilities = context.capabilities
        self.strategy, self.methods = capabilities.strategy, capabilities.methods
        self._having, self._forward = capabilities.having, capabilities.forward
        self.position, self.open, self.practised = state.position, state.open, state.practised
        self.received = self.weights = context.layout.initial(client) | state.weights
        self.states, self.moments = list(state.methods or ({} for _ in self.methods)), state.moments
        self.before_task_end, self.attributes = state.before_task_end, state.attributes
        self.steps, self.lr = 0, context.training.lr

    def receive(self, payload: Payload, position: int) -> None:
        """Take in the download for a round on the task at `position`."""
        self._settle_task(position)
        self._download(payload)
        self._begin(position)

    def _settle_task(self, position: int) -> None:
        if position == self.position:
            self._reopen()
        elif self._having["frozen"]:
            self.close()  # what a task has learned is frozen before a download can change it

    def _reopen(self) -> None:
        """Undo the end of the current task, which is to be trained further."""
        if self.before_task_end is not None:
            self.states = [
                self.before_task_end.methods.get(m, own) for m, own in enumerate(self.states)
            ]
            restored = self.weights | self.before_task_end.weights
            self.weights = {name: value for name, value in restored.items() if value is not None}
        self.open, self.before_task_end = True, None

    def _download(self, payload: Payload) -> None:
        frozen, before = self._frozen(), self.weights
        self._take(0, "receive", self.strategy.receive(self.view(0), payload))
        kept = {
            name: before[name]
            if mask is True
            else torch.where(mask, before[name], self.weights[name])
            for name, mask in frozen.items()
        }
        self.received = self.weights = self.weights | kept

    def _begin(self, position: int) -> None:
        self.advance(position)
        self._apply("start_round")

    def advance(self, position: int) -> None:
        """End and start every task up to `position`, also those that the client was away for."""
        while self.position < position:
            self.close()
            self.position, self.open, self.practised = self.position + 1, True, False
            self.before_task_end = None
            if self.context.training.optimizer_state != "run":
                self.moments = OptimizerState()
            self._apply("start_task")

    def close(self) -> None:
        """End the current task, if it is open, and remember how to undo that."""
        if self.open:
            states, weights = list(self.states), self.weights
            self._apply("end_task")
            changed = {m: own for m, own in enumerate(states) if own is not self.states[m]}
            replaced = {
                n: weights.get(n) for n, t in self.weights.items() if t is not weights.get(n)
            }
            self.before_task_end = BeforeTaskEnd(changed, replaced) if changed or replaced else None
            self.open = False

    def train_spec(
        self, repeat: int, of_task: tuple[int, int] = (0, 1), of_run: tuple[int, int] = (0, 1)
    ) -> tuple[TrainSpec, int]:
        """This round's training, and the number of rows that it draws on. See `Job`."""
        context, lr, penalty = self.context, self.context.training.lr, Penalty()
        positions, inputs = {self.position}, list[Tensors]({} for _ in self.methods)
        for m in self._having["positions"]:
            positions.update(self.methods[m].positions(self.view(m)))
        for m in self._having["learning_rate"]:
            lr = self.methods[m].learning_rate(self.view(m), lr)
        for m in self._having["step_inputs"]:
            inputs[m] = self.methods[m].step_inputs(self.view(m))
        for m in self._having["penalty"]:
            penalty += self.methods[m].penalty(self.view(m))
        if penalty.weight and context.training.optimizer == "sgd":
            # A stiffer pull would overshoot its anchor, and from twice this it diverges.
            penalty = penalty.capped(0.5 / lr)
        rows = context.rows(self.id, sorted(positions), "train")
        place = self.id, self.round, repeat
        lingering = context.resolved.scenario.tasks.lingering_share(of_task[0])
        if lingering and self.position and len(positions) == 1:
            last = context.rows(self.id, [self.position - 1], "train")
            rows = rows.mixed(last, lingering, generator(context.seed, "drift", *place))
        batches, poisson = self._plan(rows, positions, place)
        if context.training.class_weights == "balanced":
            batches = balanced(batches, context.streams.labels(rows.index))
        if (schedule := context.training.lr_schedule) and batches.steps:
            done, rounds = {"round": (0, 1), "task": of_task, "run": of_run}[schedule.over]
            if not rounds:
                cause = f"the server has not said how long a {schedule.over} is"
                raise InputError(f"{cause}. Set 'rounds-per-task'.", "training.lr_schedule.over")
            batches = scheduled(batches, schedule, done, rounds)
        masks_past = context.capabilities.masks_past_classes
        closed = context.closed(self.id, positions if masks_past else range(max(positions) + 1))
        key = address(context.seed, "steps", *place)
        resting = context.layout.resting(self.position).intersection(context.layout.trainable)
        frozen: Frozen = {**self._frozen(), **dict.fromkeys(resting, True)}
        buffers = context.layout.buffers
        held = frozenset(n for n, mask in frozen.items() if mask is True and n not in buffers)
        masks = {  # training writes to buffers, so these are put back like a part of a tensor
            name: torch.ones_like(self.weights[name], dtype=torch.bool) if mask is True else mask
            for name, mask in frozen.items()
            if name not in held
        }
        spec = TrainSpec(
            self.weights, batches, closed, lr, penalty, inputs, self.moments, key, held, masks,
            self.attributes,
        )  # fmt: skip
        if poisson is not None:
            # One more row moves others in their batch, so dropout's draws must be secret too.
            fields: dict[str, Any] = vars(spec) | {"key": poisson.random.key()}
            spec = PrivateSpec(**fields, poisson=poisson)
        return spec, len(rows)

    def _plan(
        self, rows: Rows, positions: set[int], place: Place
    ) -> tuple[BatchPlan, PoissonBatches | None]:
        """The round's batches, from the `rows` of the tasks at these `positions`."""
        context = self.context
        if mechanism := context.resolved.protection.gradient:
            order = context.roster.orders[self.id]
            tasks = len({order[position] for position in positions})
            random = mechanism.randomness("steps", *place)
            return plan_poisson(rows, order[self.position], tasks, mechanism, random)
        draw = generator(context.seed, "batches", *place)
        rows = rows if self.strategy.trains else rows[:0]
        return plan_batches(rows, context.training, context.net.least_rows, draw), None

    def finish_training(self, spec: TrainSpec, result: TrainResult) -> None:
        """Take in the trained weights, and call the methods' `end_round`."""
        self.weights, self.moments = result.weights, result.moments
        self.attributes = result.attributes
        self.steps, self.practised, factors = spec.plan.steps, True, spec.plan.lr_factors
        self.lr = spec.lr if factors is None else spec.lr * float(factors.mean())
        for m in self._having["end_round"]:
            self._take(m, "end_round", self.methods[m].end_round(self.view(m), result.inputs[m]))

    def reply(self) -> Payload:
        """The strategy's upload, before any codec."""
        replied = self.strategy.reply(self.view(0))
        if not isinstance(replied, tuple):
            kind = self.strategy.kind
            raise RunError(f"the hook 'reply' of '{kind}' must return the client and its upload")
        self._take(0, "reply", replied[0])
        return replied[1]

    def state(self, keep_shared: bool) -> ClientState:
        """What to keep for the next round. Unless `keep_shared`, the weights that its next
        download will bring are left out."""
        context, layout = self.context, self.context.layout
        dropped = layout.fixed | layout.waiting(self.position)
        if not keep_shared:
            dropped |= set(context.shared) - layout.settled(self.position)
        return ClientState(
            self.position,
            self.open,
            self.practised,
            {name: value for name, value in self.weights.items() if name not in dropped},
            self.states,
            OptimizerState() if context.training.optimizer_state == "round" else self.moments,
            before_task_end=self.before_task_end,
            attributes=self.attributes,
        )

    def latest(self) -> Tensors:
        """The tensors that the model runs with now."""
        effective = self._effective() if self.position >= 0 else None
        return self.weights if effective is None else self.weights | effective(self.weights)

    def task_weights(self, position: int) -> Tensors | None:
        """What replaces the latest tensors for one task; None if it cannot be scored."""
        own: Tensors = {}
        for method, client in self.views() if self.position >= 0 else ():
            changes = method.task_weights(client, position)
            if changes is None:
                return None
            own |= changes
        return own

    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """By table name, the rows that the methods want in the run folder."""
        tables: dict[str, list[dict[str, Any]]] = {}
        for method, client in self.views():
            for name, rows in method.tables(client).items():
                tables.setdefault(name, []).extend(rows)
        return tables

    def view(self, m: int) -> Client:
        """What the method numbered `m` sees. The strategy is number 0."""
        return Client(
            self.id, self.round, self.position, self.weights, self.states[m], self.received,
            self.steps, self.lr, self.practised, self.context, self._effective, self._forward,
        )  # fmt: skip

    def views(self) -> Iterator[tuple[Method, Client]]:
        """Each method, with the client as that method sees it."""
        return ((method, self.view(m)) for m, method in enumerate(self.methods))

    def _frozen(self) -> Frozen:
        frozen: dict[str, Tensor | Literal[True]] = {}
        for m in self._having["frozen"] if self.position >= 0 else ():
            for name, mask in self.methods[m].frozen(self.view(m)).items():
                other = frozen.get(name, mask)
                frozen[name] = True if mask is True or other is True else mask | other
        return frozen

    def _effective(self) -> Effective | None:
        hooks = [
            (self.methods[m].effective, self.methods[m].step_inputs(self.view(m)))
            for m in self._having["effective"]
        ]

        def compose(weights: Tensors) -> Tensors:
            for hook, inputs in hooks:
                weights = weights | hook(weights, inputs)
            return weights

        return compose if hooks else None

    def _apply(self, name: str) -> None:
        for m in self._having[name]:
            hook: Callable[[Client], Client] = getattr(self.methods[m], name)
            self._take(m, name, hook(self.view(m)))

    def _take(self, m: int, hook: str, result: object) -> None:
        client = returned(result, Client, self.methods[m], hook)
        self.weights, self.states[m] = client.weights, client.state
