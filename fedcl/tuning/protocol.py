"""Tune on the first tasks, reset, and report on the rest (Chaudhry et al. 2019, Algorithm 1).

The paper scores a trial on the first tasks' test rows. Here it is scored on validation rows.
"""

from dataclasses import dataclass
from typing import Any, Literal

from fedcl.core.errors import InputError
from fedcl.data.orders import Orders
from fedcl.scenario import Scenario, load_scenario

VALIDATION_FRACTION = 0.2
"""What is held back if the scenario holds back nothing."""


@dataclass(frozen=True)
class TuningProtocol:
    """Which tasks and rows the trials get, and which the final run."""

    orders: Orders
    """Each client's tasks in the whole scenario."""
    first: int | None
    """How many of them are spent on tuning. None if trials and the final run both get all."""

    @classmethod
    def of(cls, orders: Orders, first: int | Literal["all"] | None) -> "TuningProtocol":
        """The protocol for these task orders and a value of `--first-tasks`."""
        fewest = min(map(len, orders))
        if first is None:
            # Two where that leaves any, because nothing can be forgotten in one.
            return cls(orders, min(2, fewest - 1) or None)
        if first != "all" and not 0 < first < fewest:
            raise InputError(
                f"--first-tasks {first}: every client needs a task to tune on and one to report "
                f"on, and one of them has {fewest} in all. 'all' tunes and reports on every task."
            )
        return cls(orders, None if first == "all" else first)

    @property
    def notes(self) -> list[str]:
        """Warnings about what this division of the tasks cannot show."""
        most = max(map(len, self.orders))
        if self.first is None:
            if most > 1:
                return ["Tuning sees every task, which flatters a continual learner."]
            return []
        notes = []
        if self.first == 1:
            notes.append("Tuning sees one task, so it cannot tell which settings forget least.")
        if most - self.first == 1:
            notes.append("One task is left to report on, so the winner's run shows no forgetting.")
        tuned = {task for order in self.orders for task in order[: self.first]}
        if any(tuned.intersection(order[self.first :]) for order in self.orders):
            notes.append(
                "Orders differ, so some clients report on tasks that others tuned on."
                if len(set(self.orders)) > 1
                else "A task recurs, and so is both tuned on and reported on."
            )
        return notes

    def for_trial(self, scenario: Scenario) -> Scenario:
        """The scenario of a trial: the first tasks, scored on validation rows."""
        changes = {
            "data.validation_fraction": scenario.data.validation_fraction or VALIDATION_FRACTION,
            "evaluation.split": "validation",
            "evaluation.every": "end",
            "evaluation.also": [],
            "evaluation.metrics": [],
        }
        if self.first is not None:
            changes |= {"tasks.per_client": self.first, **_lengths(scenario, slice(self.first))}
        return load_scenario(scenario, overrides=changes)

    def for_report(self, scenario: Scenario) -> Scenario:
        """The scenario of the winner's run: the remaining tasks, scored on test rows."""
        changes: dict[str, Any] = {"evaluation.split": "test"}
        if self.first is not None:
            rest = slice(self.first, None)
            orders = [list(order[rest]) for order in self.orders]
            changes |= {"tasks.order": orders, "tasks.per_client": None, **_lengths(scenario, rest)}
        return load_scenario(scenario, overrides=changes)


def _lengths(scenario: Scenario, kept: slice) -> dict[str, Any]:
    """The schedule's lists that have an entry for each task, cut as the tasks are."""
    schedule = scenario.schedule
    changes = dict[str, Any]()
    if isinstance(schedule.rounds_per_task, tuple):
        changes["schedule.rounds_per_task"] = list(schedule.rounds_per_task[kept])
    if schedule.boundaries.kind == "listed":
        listed = schedule.boundaries.model_dump()["rounds"]
        changes["schedule.boundaries.rounds"] = [list(rounds[kept]) for rounds in listed]
    return changes
