"""A scenario written out in full: as YAML, and as a hash."""

import hashlib
import io
import json

from ruamel.yaml import YAML

from fedcl.scenario.schema import Scenario

_INCIDENTAL = {"name", "description", "base", "methods", "checkpoint"}


def dump_scenario(scenario: Scenario) -> str:
    """YAML with every default filled in. It loads back as an equal scenario."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 20
    text = io.StringIO()
    yaml.dump(scenario.model_dump(mode="json"), text)
    return text.getvalue()


def fingerprint(scenario: Scenario) -> str:
    """A hash of what decides the result. It is the same on a machine with other paths."""
    values = scenario.model_dump(mode="json", exclude=_INCIDENTAL, context={"portable": True})
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
