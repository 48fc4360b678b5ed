"""Says what a release costs, and whether there is room for it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcl.core.errors import InputError
from fedcl.privacy.accounting import ACCOUNTANT, epsilon_of
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.spending import Account, Entry, History, Spending, histories, worst


class Budget:
    """Keeps the `spending` within `limit`, if there is one.

    `scenario` identifies the scenario and its data.
    """

    def __init__(
        self, mechanism: Mechanism, spending: Spending, scenario: str, limit: float | None
    ) -> None:
        self.mechanism = mechanism
        self.spending = spending
        self.limit = limit
        self._scenario = scenario
        self._delta = mechanism.options.delta

    def bill(self, round: int, task: str, clients: Sequence[int], release: str = "") -> Entry:
        """What a round of these clients on a task costs."""
        return Entry(
            account=self.account(task),
            round=0 if self.mechanism.once else round,  # Such a release belongs to its task.
            clients=tuple(clients),
            steps=self.mechanism.steps,
            release=release,
        )

    def has_room(self, bill: Entry) -> bool:
        """Whether the bill can be paid within the limit."""
        return self._allows(self.spending.most_after(bill))

    def check_room(self, steps_left: Mapping[str, int], repeated: Collection[Account]) -> None:
        """Raise InputError unless an extension's further steps, by task, are within the limit.

        What was spent under the `repeated` accounts would be released again, which is free.
        """
        spent = self.spending.most
        most = dict(spent)
        for task, steps in steps_left.items():
            account = self.account(task)
            most[account] = steps + (0 if account in repeated else spent.get(account, 0))
        if not self._allows(most):
            before, after = (epsilon_of(worst(m, self._delta), self._delta) for m in (spent, most))
            raise InputError(
                f"the run has spent {before:.3g} of its {self.limit:g}, and this extension would "
                f"bring that to {after:.3g}. To leave room for an extension, begin a run with a "
                "noise_multiplier beside its epsilon.",
                "privacy.epsilon",
            )

    def summary(self) -> dict[str, Any]:
        """The `privacy` of `summary.json`."""
        mechanism = self.mechanism
        options = self.mechanism.options
        return {
            "unit": options.unit,
            "epsilon": 0.0,
            "delta": options.delta,
            **mechanism.releases(0)._asdict(),
            "accountant": ACCOUNTANT,
            "budget": options.epsilon,
            "clip": options.clip,
            "trust": options.guarantee.trusts,
            "simulated": not mechanism.real,
        } | self.spending.figures(options.delta)

    def account(self, task: str) -> Account:
        """The account to which this run's releases on a task are charged."""
        mechanism = self.mechanism
        return Account(
            scenario=self._scenario,
            task=task,
            pooled=mechanism.pooled,
            noise_multiplier=mechanism.noise_multiplier,
            sampling_rate=mechanism.sampling_rate,
        )

    def _allows(self, most: Mapping[Account, int]) -> bool:
        return all(map(self._is_within_limit, set(histories(most))))

    def _is_within_limit(self, history: History) -> bool:
        # The plan is known to be within it, so a round seldom has to wait for the accountant.
        planned = self.mechanism.releases(self.mechanism.planned_steps)
        as_planned = all(
            releases[:2] == planned[:2] and releases.steps <= planned.steps for releases in history
        )
        return self.limit is None or as_planned or epsilon_of(history, self._delta) <= self.limit
