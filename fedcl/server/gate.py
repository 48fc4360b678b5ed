"""What a round asks before it sends jobs and merges. Privacy puts its own answers in place."""

from dataclasses import replace

import numpy as np

from fedcl.core.randomness import generator
from fedcl.data import Indices
from fedcl.data.examples import Mask
from fedcl.methods import Server
from fedcl.methods.aggregation import Aggregator
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.schedule import Candidates
from fedcl.server.coverage import Coverage
from fedcl.server.state import ClientTable


class Gate:
    """Chooses the clients of one round by the scenario's sampler, and merges by its strategy.

    Where clients upload once for each task, those that are not merged yet go first. An upload can
    be in only one secure sum, so no sum may leave too few of them for another.
    """

    def __init__(self, resolved: ResolvedScenario, round: int, table: ClientTable) -> None:
        self.resolved, self.round, self.table, self.rules = resolved, round, table, resolved.rules
        self.must_merge = False
        """Whether the round ends in a merge even if no update has come."""
        self._smallest = 1
        self._preferred: Mask | None = None
        self._awaited: set[int] = set()
        """The clients whose one upload for their task has yet to get into a secure sum."""

    def plan(self, coverage: Coverage) -> None:
        """Fit the round to the updates that its task still needs. This may change the `rules`."""
        if not (coverage.once or coverage.is_repeating):
            return
        unmerged = coverage.unmerged()
        count = int(unmerged.sum())
        if count < coverage.smallest_sum:
            return
        self._smallest = coverage.smallest_sum
        self._preferred = unmerged
        if not coverage.once:
            return
        if self._smallest > 1:
            # A client in its last round cannot help to make up a later sum.
            staying = unmerged & (self.round < self.resolved.last_round)
            awaited = staying if staying.sum() >= self._smallest else unmerged
            self._awaited = set(np.flatnonzero(awaited).tolist())
        rules, goal = self.rules, self.rules.goal
        if 0 < count - goal < self._smallest:
            goal = count - self._smallest if count >= 2 * self._smallest else count
        # The uploads of a task add up over its rounds, so the last few need no quorum.
        quorum = min(rules.quorum, goal, count)
        self.rules = replace(rules, goal=goal, slots=rules.slots + goal - rules.goal, quorum=quorum)

    def candidates(self, idle: Mask) -> tuple[Indices, int]:
        """The `idle` clients that may get a job, and how many must be online for any to get one."""
        if self._preferred is None or not (idle & self._preferred).any():
            return np.flatnonzero(idle), 1
        fewest = self._smallest
        if len(self._awaited) < 2 * self._smallest:
            fewest = max(fewest, len(self._awaited))
        return np.flatnonzero(idle & self._preferred), fewest

    def postponed(self, clients: list[int]) -> list[int]:
        """Those of a round's `clients` that must wait, so that the missing have a sum to join."""
        missing = len(self._awaited.difference(clients))
        if not 0 < missing < self._smallest:
            return []
        return sorted(self._awaited.intersection(clients))[missing - self._smallest :]

    def is_last_sum(self, clients: list[int]) -> bool:
        """Whether no awaited client is left after these, so that none of them may drop out."""
        return bool(self._awaited) and self._awaited.issubset(clients)

    def choose(self, online: Indices, positions: Indices, free: int, look: int) -> Indices:
        """Those of the `online` clients that get a job. `look` counts the calls in this round."""
        resolved, table = self.resolved, self.table
        if len(online) <= free:
            return online
        rows = resolved.roster.sizes[online, positions[online]]
        known = Candidates(online, rows, table.last_job[online], table.last_loss[online])
        draw = generator(resolved.seed, "sampling", self.round, look)
        return np.unique(resolved.scenario.clients.sampling.choose(known, free, draw))

    def aggregator(self, server: Server) -> Aggregator:
        """What takes in the round's updates."""
        return Aggregator(self.resolved.strategy, server)
