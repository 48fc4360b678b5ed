"""A key that stored settings lack was added later, whichever key that is."""

import copy
import hashlib
import json

import pytest

import fedcl
from fedcl.core.options import Options, as_written
from fedcl.migrations.scenarios import FORMER_VALUES
from fedcl.scenario import Scenario, dump_scenario, fingerprint, portable
from fedcl.scenario.comparison import as_begun, changes

GIVEN = {
    "data": "digits",
    "tasks": {"kind": "split", "count": 2},
    "learner": ["lwf", "si"],
    "compression": {"up": "topk"},
    "privacy": {"unit": "client", "epsilon": 2},
}


def paths(node, *path):
    entries = node.items() if isinstance(node, dict) else enumerate(node)
    for key, value in entries:
        if isinstance(value, dict | list):
            yield from paths(value, *path, key)
        elif isinstance(key, str):
            yield (*path, key)


def without(settings, path):
    section = stored = copy.deepcopy(settings)
    for key in path[:-1]:
        section = section[key]
    del section[path[-1]]
    return stored


def sha256(settings):
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()


def test_any_key_at_its_default_could_have_been_added_later():
    scenario = fedcl.load_scenario(GIVEN)
    settings = portable(scenario)
    chosen = {("tasks", "count"), ("privacy", "unit"), ("privacy", "epsilon")}
    every = [path for path in paths(settings) if path[-1] != "kind"]
    assert len(every) > 50
    for path in every:
        stored = without(settings, path)
        if path in chosen or path in FORMER_VALUES:
            assert [change.key for change in changes(stored, scenario)] == [".".join(path)]
        else:
            assert changes(stored, scenario) == [], path
            assert fingerprint(as_begun(scenario, stored)) == sha256(stored), path


class Section(Options):
    size: int = 1


class Later(Scenario):
    section: Section = as_written({})


@pytest.mark.parametrize(("size", "changed"), [(1, []), (2, ["section"])])
def test_a_later_section_that_is_written_out_counts_only_if_it_is_not_the_default(size, changed):
    stored = portable(Scenario.model_validate({"data": "digits"}))
    later = Later.model_validate({"data": "digits", "section": {"size": size}})
    assert [change.key for change in changes(stored, later)] == changed
    assert ("section" in dump_scenario(as_begun(later, stored))) == bool(changed)


def test_a_strength_that_the_user_chose_and_has_taken_out_is_a_change():
    given = {"data": {"kind": "digits", "binarize": True}, "model": "made", "learner": "ewc"}
    stored = portable(fedcl.load_scenario(given, overrides={"learner.strength": 100}))
    assert changes(stored, fedcl.load_scenario(given)) == [("learner.strength", 100, None)]
