"""A scenario written out in full: as YAML, and as a hash."""

import hashlib
import json
from typing import Any

from fedcl.core.formats import FORMAT, yaml_text
from fedcl.core.in_memory import by_definition
from fedcl.migrations.scenarios import formerly_hashed
from fedcl.models.weights import digest
from fedcl.scenario.schema import Scenario

_TUNING = {"tuned", "untuned"}
_INCIDENTAL = {
    "name",
    "description",
    "base",
    "method",
    "methods",
    "checkpoint",
    "logging",
    *_TUNING,
}


def dump_scenario(scenario: Scenario) -> str:
    """YAML with every default filled in. It loads back as an equal scenario."""
    empty = {key for key in _TUNING if not getattr(scenario, key)}
    values = scenario.model_dump(mode="json", exclude=empty)
    return yaml_text({"format": FORMAT, **_without_later_keys(values, scenario)})


def portable(scenario: Scenario) -> dict[str, Any]:
    """The settings that decide a run's result, without names, local paths or this machine's
    limits."""
    settled = scenario.model_copy(update={"model": scenario.model.settled()})
    values = settled.model_dump(mode="json", exclude=_INCIDENTAL, context={"portable": True})
    del values["clients"]["state_memory"]
    if values["privacy"]:
        del values["privacy"]["lifetime"]
    values["model"]["kind"] = by_definition(scenario.model.kind)
    values["model"]["weights"] = scenario.model.weights and digest(scenario.model.weights)
    return _without_later_keys(values, scenario)


def fingerprint(scenario: Scenario) -> str:
    """A hash of `portable(scenario)`, which is the same on every machine."""
    return hash_of(portable(scenario))


def fingerprints(scenario: Scenario) -> list[str]:
    """Each fingerprint under which something may be stored for this scenario, today's first."""
    settings = portable(scenario)
    return [hash_of(settings), *map(hash_of, formerly_hashed(settings))]


def hash_of(settings: dict[str, Any]) -> str:
    """A hash of some settings, whatever the order of their keys."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def _without_later_keys(values: dict[str, Any], scenario: Scenario) -> dict[str, Any]:
    for *sections, key in scenario.later_keys:
        section: Any = values
        for name in sections:
            section = section[name]
        del section[key]
    return values
