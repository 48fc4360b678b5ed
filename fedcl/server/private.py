"""The server's part in privacy: it pays for each round first, and may sample and add the noise."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from operator import call
from typing import Any

import numpy as np

from fedcl.data import Indices
from fedcl.methods import Server
from fedcl.methods.aggregation import Aggregator
from fedcl.privacy.averaging import NoisyAverage
from fedcl.privacy.mechanism import ALL_TASKS
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.budget import RunBudget
from fedcl.server.gate import Gate
from fedcl.server.state import ClientTable


def gate_for(
    resolved: ResolvedScenario, round: int, table: ClientTable, budget: RunBudget | None,
    note: Callable[[str], None],
) -> Gate:  # fmt: skip
    """The gate of a round. A run without a folder has no `budget`."""
    if resolved.privacy is None:
        return Gate(resolved, round, table)
    kind = _ExampleGate if resolved.privacy.unit == "example" else _ClientGate
    return kind(resolved, round, table, budget, note)


class _PayingGate(Gate):
    def __init__(
        self, resolved: ResolvedScenario, round: int, table: ClientTable, budget: RunBudget | None,
        note: Callable[[str], None],
    ) -> None:  # fmt: skip
        super().__init__(resolved, round, table)
        assert resolved.privacy is not None
        self.mechanism, self._budget, self._note = resolved.privacy, budget, note

    def _note_spent(self, task: str) -> None:
        rows = "" if self.mechanism.pooled else f" of task {task}"
        self._note(f"The privacy budget{rows} is spent, so its remaining rounds train nothing.")


class _ExampleGate(_PayingGate):
    """Lets those of the sampled clients pass whose tasks have room in the budget."""

    def choose(self, online: Indices, positions: Indices, free: int, look: int) -> Indices:
        if self.mechanism.once:
            online = online[self.table.position[online] != positions[online]]
        by_task = defaultdict(list)
        for client in super().choose(online, positions, free, look).tolist():
            by_task[self.mechanism.task(client, positions[client])].append(client)
        paid = [client for task, group in by_task.items() for client in self._pay(task, group)]
        return np.array(sorted(paid), np.int64)

    def _pay(self, task: str, clients: list[int]) -> list[int]:
        if self._budget is None:
            return clients
        covered = self._budget.pay_for_uploads(self.round, task, clients)
        if len(covered) < len(clients):
            self._note_spent(task)
        return covered


class _ClientGate(_PayingGate):
    """Draws each client independently, and owes a noisy merge whoever answers."""

    def __init__(self, resolved: ResolvedScenario, *arguments: Any) -> None:
        super().__init__(resolved, *arguments)
        self.rules = replace(self.rules, slots=resolved.clients, goal=resolved.clients)

    def choose(self, online: Indices, positions: Indices, free: int, look: int) -> Indices:
        self.must_merge = self._budget is None or self._budget.pay_for_merge(self.round)
        if not self.must_merge:
            self._note_spent(ALL_TASKS)
        resolved, mechanism = self.resolved, self.mechanism
        random = mechanism.randomness("sampling", self.round)
        drawn = random.poisson_sample(resolved.clients, mechanism.sampling_rate)
        return np.intersect1d(drawn, online, assume_unique=True) if self.must_merge else online[:0]

    def aggregator(self, server: Server) -> Aggregator:
        release = self._budget.merge_once if self._budget else call
        return NoisyAverage(self.resolved.strategy, server, self.mechanism, release)
