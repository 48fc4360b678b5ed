"""What is settled about a round before it begins."""

from dataclasses import dataclass, replace

import numpy as np

from fedcl.data import Indices
from fedcl.data.examples import Mask
from fedcl.privacy.protection import Payments
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.schedule import RoundRules
from fedcl.server.coverage import Coverage
from fedcl.server.state import CoordinatorState


@dataclass(frozen=True, kw_only=True)
class RoundPlan:
    """Who may train in a round, who goes first, and when the round ends.

    Where clients upload once for each task, those that are not merged yet go first. An upload can
    be in only one secure sum, so no sum may leave too few of them for another.
    """

    number: int
    rules: RoundRules
    present: Mask
    """The clients that have joined, and have neither left nor been retired."""
    preferred: Mask | None = None
    """The clients whose updates their task still needs, if they are to go first."""
    awaited: frozenset[int] = frozenset()
    """The clients whose one upload for their task has yet to get into a secure sum."""
    smallest_sum: int = 1

    def candidates(self, idle: Mask) -> tuple[Indices, int]:
        """The `idle` clients that may get a job, and how many must be online for any to get one."""
        if self.preferred is None or not (idle & self.preferred).any():
            return np.flatnonzero(idle), 1
        fewest = self.smallest_sum
        if len(self.awaited) < 2 * self.smallest_sum:
            fewest = max(fewest, len(self.awaited))
        return np.flatnonzero(idle & self.preferred), fewest

    def postponed(self, clients: list[int]) -> list[int]:
        """Those of a round's `clients` that must wait, so that the missing have a sum to join."""
        missing = len(self.awaited.difference(clients))
        if not 0 < missing < self.smallest_sum:
            return []
        return sorted(self.awaited.intersection(clients))[missing - self.smallest_sum :]

    def is_last_sum(self, clients: list[int]) -> bool:
        """Whether no awaited client is left after these, so that none of them may drop out."""
        return bool(self.awaited) and self.awaited.issubset(clients)


def plan_round(
    resolved: ResolvedScenario, state: CoordinatorState, coverage: Coverage, payments: Payments
) -> RoundPlan:
    """The plan of the next round."""
    number = state.round + 1
    last_round = resolved.last_rounds(state.retired)
    plan = RoundPlan(
        number=number,
        rules=resolved.protection.rules(resolved.rules, number, payments),
        present=(resolved.first_round <= number) & (number <= last_round),
    )
    if not (coverage.once or coverage.is_repeating):
        return plan
    unmerged = coverage.unmerged()
    smallest = coverage.smallest_sum
    if unmerged.sum() < smallest:
        return plan
    plan = replace(plan, preferred=unmerged, smallest_sum=smallest)
    if not coverage.once:
        return plan
    if smallest > 1:
        # A client in its last round cannot help to make up a later sum.
        staying = unmerged & (number < last_round)
        awaited = staying if staying.sum() >= smallest else unmerged
        plan = replace(plan, awaited=frozenset(np.flatnonzero(awaited).tolist()))
    return replace(plan, rules=_leaving_enough(plan.rules, int(unmerged.sum()), smallest))


def _leaving_enough(rules: RoundRules, unmerged: int, smallest: int) -> RoundRules:
    """Rules under which this round leaves either no client unmerged, or enough for another sum."""
    goal = rules.goal
    if 0 < unmerged - goal < smallest:
        goal = unmerged - smallest if unmerged >= 2 * smallest else unmerged
    # The uploads of a task add up over its rounds, so the last few need no quorum.
    quorum = min(rules.quorum, goal, unmerged)
    return replace(rules, goal=goal, slots=rules.slots + goal - rules.goal, quorum=quorum)
