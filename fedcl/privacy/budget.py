"""Says what a release costs, and whether there is room for it."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from fedcl.core.errors import InputError
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.spending import Account, Entry, Spending, histories, worst


class Budget:
    """Keeps the `spending` within the mechanism's limit, if it `is_limited`.

    `scenario` identifies the scenario and its data.
    """

    def __init__(
        self, mechanism: Mechanism, spending: Spending, scenario: str, is_limited: bool
    ) -> None:
        self.mechanism = mechanism
        self.spending = spending
        self._is_limited = is_limited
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

    def bill_for_scores(self, task: str) -> Entry:
        """What the noisy score on a task costs. All clients pay alike, so one stands for them."""
        noise = self.mechanism.score_noise
        account = self.account(task)._replace(
            noise_multiplier=noise, sampling_rate=1.0, sums_noise=0.0, for_scores=True
        )
        return Entry(account=account, round=0, clients=(0,), steps=1)

    def has_room(self, bill: Entry) -> bool:
        """Whether the bill can be paid within the limit."""
        return self._allows(self.spending.most_after(bill))

    def check_room(self, steps_left: Mapping[str, int], repeated: Collection[Account]) -> None:
        """Raise InputError unless an extension's further steps, by task, are within the limit.

        What was spent under the `repeated` accounts would be released again, which is free.
        """
        spent = self.spending.most
        if self.mechanism.by_group:
            self._check_same_cost()
        most = dict(spent)
        for task, steps in steps_left.items():
            account = self.account(task)
            most[account] = steps + (0 if account in repeated else spent.get(account, 0))
        if self._allows(most):
            return
        if self.mechanism.by_group:
            raise InputError("groups have paid for no further rounds of a task", "privacy.epsilon")
        before, after = (worst(each, self._delta)[1] for each in (spent, most))
        raise InputError(
            f"the run has spent {before:.3g} of its {self.mechanism.limit:g}, and this extension "
            f"would bring that to {after:.3g}. To leave room for an extension, begin a run with a "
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
            "accountant": mechanism.accountant,
            "budget": options.epsilon,
            "clip": options.clip,
            "noise": options.noise,
            "score_share": options.score_share if mechanism.score_noise else 0.0,
            "score_noise": mechanism.score_noise,
            **({"tasks_per_group": mechanism.tasks_per_unit} if mechanism.by_group else {}),
            "trust": mechanism.trusts,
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
            accountant=mechanism.accountant,
            sums_noise=mechanism.sums_noise_by_step,
            cap=(mechanism.limit, mechanism.planned_steps) if mechanism.by_group else None,
        )

    def _check_same_cost(self) -> None:
        planned = self.mechanism.noise_multiplier, self.mechanism.sampling_rate
        trained = (account for account in self.spending.most if not account.for_scores)
        if any(account.noise_and_rate != planned for account in trained):
            raise InputError(
                "each group's budget is divided among its tasks when a run begins, and this "
                "extension would change what a task costs. Keep schedule.rounds_per_task, and "
                "batch_size, epochs and steps under training.",
                "privacy.epsilon",
            )

    def _allows(self, most: Mapping[Account, int]) -> bool:
        if self.mechanism.by_group:
            return self._is_prepaid(most)
        return not self._is_limited or all(map(self.mechanism.allows, set(histories(most))))

    def _is_prepaid(self, most: Mapping[Account, int]) -> bool:
        """A group pays for a whole task as it enters it, so no task may take further steps."""
        steps = Counter[Account]()
        for account, count in most.items():
            if not account.for_scores:
                steps[account._replace(scenario="", cap=None)] += count
        planned = self.mechanism.task_steps
        return all(
            count <= planned[task]
            for task in planned
            if (count := steps[self.account(task)._replace(scenario="", cap=None)])
        )
