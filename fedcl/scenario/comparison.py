"""Says whether a scenario is the one that a run has stored, or that another party has sent.

Stored settings list every key that their release knew. So a key that they lack was added later,
and it makes no difference as long as it has its default. Whoever adds a key need do nothing here,
provided that its default does what fedcl did before.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from fedcl.migrations.scenarios import FORMER_VALUES, former_defaults, todays_scenario
from fedcl.scenario.dump import portable
from fedcl.scenario.layers import Layer
from fedcl.scenario.loader import load_scenario
from fedcl.scenario.schema import KeyPath, Scenario


class Change(NamedTuple):
    """A dotted key whose value is not the stored one. None stands for a key that is left out."""

    key: str
    stored: Any
    asked: Any


def changes(stored: Mapping[str, Any], scenario: Scenario) -> list[Change]:
    """The keys in which `scenario` is another run than `stored`, a `portable` of any release."""
    return list(_changes(stored, portable(_without_later_keys(scenario, stored)), ()))


def as_begun(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    """The scenario with which a stored run goes on.

    It has the defaults that the run began with, and is written out without the keys that were added
    since. So it has the run's fingerprint, by which the privacy ledger knows what is paid for.
    """
    return _without_later_keys(with_defaults_of(scenario, stored), stored)


def as_begun_in(scenario: Scenario, folder: Path) -> Scenario:
    """As `as_begun`, for the run whose `scenario.yaml` is in `folder`. No own code is imported."""
    file = folder / "scenario.yaml"
    return as_begun(scenario, todays_scenario(Layer.read(file).values, file))


def with_defaults_of(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    """The scenario, in which a key that is unset has the default that the stored run began with."""
    overrides = former_defaults(stored, scenario.model_dump(mode="json"))
    return load_scenario(scenario, overrides=overrides) if overrides else scenario


def in_words(found: Iterable[tuple[str, Any, Any]], whose: str) -> str:
    """The first few changes, where `whose` names the party with the stored values."""
    return "; ".join(
        f"{key[:80]} is {json.dumps(asked)[:80]}, and {whose} has {json.dumps(stored)[:80]}"
        for key, stored, asked in list(found)[:3]
    )


def differences(asked: dict[str, Any], other: dict[str, Any], whose: str) -> str:
    """The first keys in which two mappings of settings differ, in words. Empty if none do."""
    return in_words(_changes(other, asked, ()), whose)


def _changes(stored: Any, asked: Any, path: KeyPath) -> Iterator[Change]:
    if isinstance(stored, Mapping) and isinstance(asked, Mapping):
        same_kind = stored.get("kind") == asked.get("kind")
        for name in {**stored, **asked} if same_kind else ["kind"]:
            yield from _changes(stored.get(name), asked.get(name), (*path, name))
    elif _are_lists_of_sections(stored, asked):
        for place, pair in enumerate(zip(stored, asked, strict=True)):
            yield from _changes(pair[0], pair[1], (*path, place))
    elif stored != asked:
        yield Change(".".join(map(str, path)), stored, asked)


def _are_lists_of_sections(stored: Any, asked: Any) -> bool:
    if not (isinstance(stored, list) and isinstance(asked, list) and len(stored) == len(asked)):
        return False
    return all(isinstance(entry, Mapping) for entry in (*stored, *asked))


def _without_later_keys(scenario: Scenario, stored: Mapping[str, Any]) -> Scenario:
    whole = scenario.with_later_keys(())
    return whole.with_later_keys(_later_keys(whole, portable(whole), stored, ()))


def _later_keys(value: Any, written: Any, stored: Any, path: KeyPath) -> Iterator[KeyPath]:
    """The keys that have their default and that `stored` lacks. `written` is the `value`'s dump."""
    if _are_lists_of_sections(stored, written):
        # Combined learners are one value, which is written as a list of its parts.
        entries = getattr(value, "parts", value)
        for place, entry in enumerate(entries):
            yield from _later_keys(entry, written[place], stored[place], (*path, place))
    elif isinstance(written, Mapping) and isinstance(stored, Mapping):
        if isinstance(value, tuple):  # A chain of one codec is written as that codec.
            value = value[0]
        inner = dict(value) if isinstance(value, BaseModel | Mapping) else {}
        for name in written.keys() & inner.keys():
            if name in stored:
                yield from _later_keys(inner[name], written[name], stored[name], (*path, name))
            elif (*path, name) in FORMER_VALUES:
                if inner[name] == FORMER_VALUES[*path, name]:
                    yield (*path, name)
            elif isinstance(value, BaseModel) and _has_default(value, name):
                yield (*path, name)


def _has_default(section: BaseModel, name: str) -> bool:
    field = type(section).model_fields.get(name)
    if field is None:  # Flower's and users' kinds take further options, and list those given.
        return False
    default = field.get_default(call_default_factory=True, validated_data=dict(section))
    if field.validate_default:
        default = TypeAdapter(field.rebuild_annotation()).validate_python(default)
    return name not in section.model_fields_set or bool(getattr(section, name) == default)
