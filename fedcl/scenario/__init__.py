"""Scenarios: the typed schema, and the way from a file, a preset and overrides to one of them."""

from fedcl.scenario.dump import dump_scenario, fingerprint, portable
from fedcl.scenario.layers import Overrides
from fedcl.scenario.loader import ScenarioSource, load_scenario, located
from fedcl.scenario.schema import Scenario

__all__ = [
    "Overrides",
    "Scenario",
    "ScenarioSource",
    "dump_scenario",
    "fingerprint",
    "load_scenario",
    "located",
    "portable",
]
