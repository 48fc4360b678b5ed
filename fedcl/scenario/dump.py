"""A scenario written out in full: as YAML, and as a hash."""

import hashlib
import io
import json
from functools import reduce
from operator import getitem
from typing import Any

from ruamel.yaml import YAML

from fedcl.models.weights import digest
from fedcl.scenario.schema import Scenario

_TUNING = {"tuned", "untuned"}
_INCIDENTAL = {
    "name", "description", "base", "method", "methods", "checkpoint", "logging", *_TUNING,
}  # fmt: skip
_OPTIONAL_KEYS = {
    "model.weights", "model.freeze", "training.lr_schedule", "training.clip_norm",
    "training.augment", "secure_aggregation", "tasks.first", "tasks.blur", "tasks.drift",
    "privacy", "data.public",
}  # fmt: skip
"""Keys that `portable` leaves out while they are unset. Stored fingerprints depend on this list, so
it never changes. A new key needs no entry: see `comparison.py`."""


def dump_scenario(scenario: Scenario) -> str:
    """YAML with every default filled in. It loads back as an equal scenario."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 20
    text = io.StringIO()
    empty = {key for key in _TUNING if not getattr(scenario, key)}
    values = scenario.model_dump(mode="json", exclude=empty)
    yaml.dump(_without_later_keys(values, scenario), text)
    return text.getvalue()


def portable(scenario: Scenario) -> dict[str, Any]:
    """The settings that decide a run's result, without names, local paths or this machine's
    limits."""
    settled = scenario.model_copy(update={"model": scenario.model.settled()})
    values = settled.model_dump(mode="json", exclude=_INCIDENTAL, context={"portable": True})
    del values["clients"]["state_memory"]
    values["model"]["weights"] = scenario.model.weights and digest(scenario.model.weights)
    for *sections, key in (dotted.split(".") for dotted in _OPTIONAL_KEYS):
        section = reduce(getitem, sections, values)
        if not section.get(key, True):
            del section[key]
    return _without_later_keys(values, scenario)


def fingerprint(scenario: Scenario) -> str:
    """A hash of `portable(scenario)`, which is the same on every machine."""
    return hash_of(portable(scenario))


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
