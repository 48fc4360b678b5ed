"""What scenarios of earlier releases meant, where a default has changed since.

A key that was only added needs no entry here: `comparison.py` sees that from the stored scenario.
"""

from collections.abc import Mapping
from typing import Any

from fedcl.data.build import files_fingerprint
from fedcl.data.encoder import KEY
from fedcl.learners.regularization.ewc import EWC
from fedcl.models.pretrained import PretrainedImageModel
from fedcl.scenario.loader import load_scenario
from fedcl.scenario.schema import Scenario

_EWC_STRENGTH = 100.0
"""The default of release 0.1. Today's is the same, except for a model of the inputs' density."""
_SINCE_0_1 = ("training", "class_weights")
"""A key that every later release writes."""
_MAX_TOKENS = 256
"""The default under recipe 1. Today's is the model's own."""


def with_former_defaults(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    """The scenario, in which a key that is unset has the default that the stored run began with."""
    return with_former_recipes(_with_former_strength(scenario, stored), stored)


def with_former_recipes(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    """The scenario, whose pretrained model and encoder get their inputs as the stored run's did."""
    return _with_former_model(_with_former_encoder(scenario, stored), stored)


def under_recipe_1(scenario: Scenario) -> Scenario:
    """The scenario as it was read before there was a key `recipe`."""
    defaults = {"data": {"encoder": {"max_tokens": _MAX_TOKENS}}, "model": {}}
    return with_former_recipes(scenario, defaults)


def has_former_recipe(scenario: Scenario) -> bool:
    """Whether the scenario's pretrained model or encoder ignores a part of its own files."""
    parts = scenario.model, scenario.data.encoder
    return any(getattr(part, "recipe", None) == 1 for part in parts)


def with_former_digest(data: Mapping[str, Any], begun: Scenario) -> dict[str, Any]:
    """Today's `data.json`, with the encoder as a run that was `begun` so has recorded it."""
    if begun.data.encoder is None or KEY not in data["files"]:
        return dict(data)
    files = data["files"] | {KEY: begun.data.encoder.digest()}
    return {**data, "files": files, "fingerprint": files_fingerprint(files)}


def _with_former_encoder(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    data = stored.get("data")
    encoder = scenario.data.encoder
    if encoder is None or not isinstance(data, dict) or not _is_recipe_1(data.get("encoder")):
        return scenario
    former = {"recipe": 1, "max_tokens": encoder.max_tokens}
    if encoder.max_tokens is None and data["encoder"].get("max_tokens") == _MAX_TOKENS:
        former["max_tokens"] = _MAX_TOKENS
    source = scenario.data.model_copy(update={"encoder": encoder.model_copy(update=former)})
    return scenario.model_copy(update={"data": source})


def _with_former_model(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    model = scenario.model
    is_pretrained = isinstance(model, PretrainedImageModel) and model.weights is not None
    if not is_pretrained or not _is_recipe_1(stored.get("model")):
        return scenario
    return scenario.model_copy(update={"model": model.model_copy(update={"recipe": 1})})


def _is_recipe_1(section: Any) -> bool:
    """The key `recipe` came with recipe 2."""
    return isinstance(section, dict) and section.get("recipe", 1) == 1


def _with_former_strength(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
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
