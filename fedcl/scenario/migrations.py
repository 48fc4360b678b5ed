"""What scenarios of release 0.1 meant, where a default has changed since.

A key that was only added needs no entry here: `comparison.py` sees that from the stored scenario.
"""

from collections.abc import Mapping
from typing import Any

from fedcl.learners.regularization.ewc import EWC
from fedcl.scenario.loader import load_scenario
from fedcl.scenario.schema import Scenario

_EWC_STRENGTH = 100.0
"""The default of release 0.1. Today's is the same, except for a model of the inputs' density."""
_SINCE_0_1 = ("training", "class_weights")
"""A key that every later release writes."""


def with_former_defaults(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    """The scenario, in which a key that is unset has the default that the stored run began with."""
    section, key = _SINCE_0_1
    training = stored.get(section)
    if not isinstance(training, dict) or key in training:
        return scenario
    learner = stored.get("learner")
    stored_parts = learner if isinstance(learner, list) else [learner]
    overrides = {}
    for dotted, part, had in zip(
        _strength_keys(scenario), scenario.learner.parts, stored_parts, strict=False
    ):
        is_unset = isinstance(part, EWC) and part.strength is None
        if is_unset and isinstance(had, dict) and had.get("strength") == _EWC_STRENGTH:
            overrides[dotted] = _EWC_STRENGTH
    return load_scenario(scenario, overrides=overrides) if overrides else scenario


def may_be_unset(scenario: Scenario) -> set[str]:
    """The keys that hold a former default which today's default equals in this scenario.

    A site cannot know under which release its server's run began, so it leaves these keys unset.
    """
    if _SINCE_0_1 not in scenario.later_keys or not scenario.model.objective.has_head:
        return set()
    return {
        dotted
        for dotted, part in zip(_strength_keys(scenario), scenario.learner.parts, strict=True)
        if isinstance(part, EWC) and part.strength == _EWC_STRENGTH
    }


def reads_files_the_former_way(data: Mapping[str, Any]) -> bool:
    """Whether the run with this `data.json` split a user's files and chose columns as 0.1 did."""
    return "agreement" in data and "defaults" not in data["agreement"]


def _strength_keys(scenario: Scenario) -> list[str]:
    count = len(scenario.learner.parts)
    if count == 1:
        return ["learner.strength"]
    return [f"learner.{place}.strength" for place in range(count)]
