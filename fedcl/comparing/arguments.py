"""Writes the arguments of `fedcl.compare` and `fedcl.tune` as the commands take them."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.scenario import Overrides, Scenario, ScenarioSource
from fedcl.scenario.layers import override_layers
from fedcl.scenario.objects import Namer
from fedcl.scenario.syntax import parse


class Arguments:
    """Names each object once, so that all runs have the same name for it. The data stays findable
    for as long as this is kept."""

    def __init__(self) -> None:
        self._namer = Namer()

    def source(self, source: ScenarioSource) -> ScenarioSource:
        """The scenario, with a name for each object in it."""
        return self._namer.named(source) if isinstance(source, Mapping) else source

    def settings(self, overrides: Overrides) -> list[str]:
        """A `KEY=VALUE` for each override."""
        if not isinstance(overrides, Mapping):
            return listed(overrides)
        return [f"{key}={self._text(key, value)}" for key, value in overrides.items()]

    def axes(self, given: Overrides) -> list[str]:
        """A `KEY=V1,V2` for each key of a mapping. Text stays as it is."""
        if not isinstance(given, Mapping):
            return listed(given)
        axes = []
        for key, values in given.items():
            if isinstance(values, Mapping) or not isinstance(values, Iterable):
                raise InputError("expected a list of values to try", key)
            if not isinstance(values, str):
                values = ",".join(self._text(key, value) for value in values)
            axes.append(f"{key}={values}")
        return axes

    def _text(self, key: str, value: Any) -> str:
        """The value as YAML."""
        key = key.rpartition(":")[2]  # A key of a search may begin with its method.
        (layer,) = override_layers({key: value})
        value = self._namer.named(layer.values)
        for part in key.split("."):
            value = value[part.strip()]
        with suppress(InputError):
            if isinstance(value, str) and "," not in value and parse(value, key)[0] == value:
                return value
        try:
            return json.dumps(value, default=_plain, ensure_ascii=False)
        except TypeError as error:
            raise InputError(str(error), key) from None


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"a {type(value).__name__} can only be given in the scenario itself")


def listed(words: str | Iterable[str]) -> list[str]:
    """One word or several, as a list."""
    return [words] if isinstance(words, str) else list(words)


def at_least_one(**numbers: int | None) -> None:
    """Raise InputError unless each is None or a whole number above 0."""
    for name, number in numbers.items():
        if number is not None and not (isinstance(number, int) and number >= 1):
            raise InputError(f"{name}: expected a whole number from 1, not {number!r}")


def source_name(source: ScenarioSource) -> str:
    """What a default folder is called after."""
    if isinstance(source, Scenario):
        return source.name
    return str(source.get("name", "scenario")) if isinstance(source, Mapping) else Path(source).stem
