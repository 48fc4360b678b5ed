"""What a scenario means for the periods of a user's own files, and what changes as one opens."""

import json
from collections.abc import Mapping
from typing import Any

from fedcl.data import Catalog, Roster
from fedcl.data.own.source import Files
from fedcl.data.period_rules import PeriodRules
from fedcl.data.tasks import Column
from fedcl.scenario.ownership import ROUNDS, is_adjustable, shared_changes
from fedcl.scenario.schema import Scenario
from fedcl.schedule.schedules import Sync

Json = dict[str, Any]
GROWING_MODELS = ("mlp", "linear", "tabular", "conv1d")
GROWING_STRATEGIES = (
    "local",
    "fedavg",
    "fedprox",
    "fedcurv",
    "fedweit",
    "scaffold",
    "fedbuff",
    "fedasync",
)
GROWING_LEARNERS = (
    "finetune",
    "cumulative",
    "stable-sgd",
    "ewc",
    "online-ewc",
    "si",
    "mas",
    "imm",
    "lwf",
    "replay",
    "derpp",
    "er-ace",
    "icarl",
    "gem",
    "agem",
    "apd",
)
"""These keep nothing of the inputs' width but weights, figures for each weight, and examples."""


def period_rules(scenario: Scenario) -> PeriodRules:
    """A period needs the same quorum as a round at real sites."""
    schedule = scenario.schedule
    tasks = scenario.tasks
    quorum = schedule.quorum if isinstance(schedule, Sync) else None
    by_period = isinstance(tasks, Column)
    return PeriodRules(
        quorum=max(quorum or 1, scenario.secure.smallest if scenario.secure else 1),
        majority=quorum is None,
        in_step=by_period and tasks.order == "shared" and not (tasks.count or tasks.per_client),
        shared_outputs=not by_period or tasks.setting == "domain",
        once=scenario.privacy is not None and scenario.privacy.guarantee.clips == "example",
        by_group=_is_by_group(scenario),
        growing_inputs=_takes_new_inputs(scenario),
    )


def _is_by_group(scenario: Scenario) -> bool:
    has_groups = isinstance(scenario.data, Files) and scenario.data.group is not None
    return has_groups and scenario.privacy is not None and scenario.privacy.unit == "group"


def _takes_new_inputs(scenario: Scenario) -> bool:
    model = scenario.model
    return (
        model.kind in GROWING_MODELS
        and not (model.weights or model.freeze or scenario.training.augment)
        and scenario.strategy.kind in GROWING_STRATEGIES
        and all(part.kind in GROWING_LEARNERS for part in scenario.learner.parts)
        and isinstance(scenario.tasks, Column)
    )


def with_adjustments(
    agreement: Json, earlier: Json, stored: Mapping[str, Any], scenario: Scenario
) -> Json:
    """The agreement, with the rates and rounds on its record that change as its new periods open.

    `stored` are the portable settings under which the `earlier` agreement was trained.
    """
    had = len(earlier["tasks"])
    if _is_by_group(scenario):
        agreement = agreement | {"began": earlier.get("began", had)}
    adjusted = [change for change in shared_changes(stored, scenario) if is_adjustable(change.key)]
    if len(agreement["tasks"]) == had or not adjusted:
        return agreement
    task = agreement["tasks"][had]["name"]
    sentences = [
        f"From task {task} on, {key} is {json.dumps(new)}. It was {json.dumps(old)}."
        for key, old, new in adjusted
    ]
    agreement = agreement | {"changes": [*agreement.get("changes", ()), *sentences]}
    for key, old, _ in adjusted:
        if key == ROUNDS:
            kept = earlier.get("rounds", [])
            trained = min(had, stored["tasks"].get("count") or had)
            agreement["rounds"] = old if isinstance(old, list) else [*kept, *[old] * had][:trained]
    return agreement


def rounds_of_tasks(
    rounds: int | tuple[int, ...], catalog: Catalog, roster: Roster
) -> int | tuple[int, ...]:
    """`schedule.rounds_per_task`, which does not apply to the tasks before it was changed."""
    earlier = catalog.record.get("agreement", {}).get("rounds")
    if not earlier or isinstance(rounds, tuple):
        return rounds
    positions = roster.sizes.shape[1]
    return (*earlier, *[rounds] * positions)[:positions]
