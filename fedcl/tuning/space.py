"""The keys that are searched, and the values that each may take."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Any

from fedcl.comparing.grid import split_values
from fedcl.core.errors import InputError, suggest
from fedcl.learners.regularization.ewc import default_strength
from fedcl.scenario import Scenario, load_scenario
from fedcl.scenario.syntax import LocatedError

_NUMBER = r"[+-]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][+-]?\d+)?"
_RANGE = re.compile(rf"(log:)?\s*({_NUMBER})\s*\.\.\s*({_NUMBER})")
_SEARCHABLE = ("training", "strategy", "learner", "model", "schedule", "compression")
"""The other sections set the problem. A search over those would pick the easiest one."""
_STRENGTHS = ("strength", "mu", "l1", "l2")
_ABSENT = object()


@dataclass(frozen=True)
class SearchRange:
    """An interval of numbers to search, on a linear or a log scale. `whole` means integers."""

    low: float
    high: float
    log: bool
    whole: bool = False
    start: float | None = None
    """The scenario's own value, if it is in the range."""

    def text(self, value: float) -> str:
        """A proposed value as YAML, short enough to be typed again."""
        if self.whole:
            return str(round(value))
        return repr(min(max(float(f"{value:.6g}"), self.low), self.high))

    def __str__(self) -> str:
        return f"{'log:' if self.log else ''}{self.low:g}..{self.high:g}"


@dataclass(frozen=True)
class SearchChoices:
    """A list of values to choose from."""

    values: tuple[str, ...]
    """Each as YAML."""

    def __str__(self) -> str:
        return ",".join(self.values)


SearchSpace = dict[str, SearchRange | SearchChoices]


def search_space(scenario: Scenario, given: Sequence[str]) -> SearchSpace:
    """What each `--search` says, or without any the learning rate and the method's strengths."""
    if not given:
        return {"training.lr": _around(scenario.training.lr, 10), **dict(_strengths(scenario))}
    space: SearchSpace = {}
    for text in given:
        _, key, values = _parts(text)
        if key in space:
            raise InputError(f"--search: '{key}' is given twice")
        try:
            space[key] = _axis(scenario, key, values)
        except InputError as error:
            reason = f"{error.key}: " if isinstance(error, LocatedError) and error.key else ""
            raise InputError(f"--search {text}: {reason}{error.message}") from None
    return space


def searches_by_method(scenarios: Sequence[Scenario], given: Sequence[str]) -> list[list[str]]:
    """For each method's scenario, the `--search` options that apply to it.

    `METHOD:KEY=...` applies to that method. A plain key applies to every method that has it.
    """
    names = [scenario.method or "" for scenario in scenarios]
    shares: list[list[str]] = [[] for _ in scenarios]
    for text in given:
        method, key, _ = _parts(text)
        if method and method not in names:
            hint = suggest(method, filter(None, names)) if any(names) else "Add it to --method."
            raise InputError(f"--search {text}: '{method}' is not being tuned. {hint}")
        takers = [name == method for name in names] if method else _takers(scenarios, key, text)
        for share in compress(shares, takers):
            share.append(text)
    return shares


def _takers(scenarios: Sequence[Scenario], key: str, text: str) -> list[bool]:
    """Which scenarios have the key. If none has, all are given it, and the first refuses it."""

    def takes(scenario: Scenario) -> bool:
        try:
            search_space(scenario, [text])
        except InputError:
            # A method that has the key and refuses these values must say so.
            return _value(scenario, key, _ABSENT) is not _ABSENT
        return True

    takers = [takes(scenario) for scenario in scenarios]
    return takers if any(takers) else [True] * len(scenarios)


def _parts(text: str) -> tuple[str, str, str]:
    """The method, the key and the values of `METHOD:KEY=VALUES`. The method may be empty."""
    left, _, values = text.partition("=")
    method, _, key = left.rpartition(":")
    return method.strip(), key.strip(), values.strip()


def _around(value: float, factor: float) -> SearchRange:
    return SearchRange(value / factor, value * factor, log=True, start=value)


def _strengths(scenario: Scenario) -> Iterator[tuple[str, SearchRange]]:
    for section in ("strategy", "learner"):
        found = _value(scenario, section)
        listed = isinstance(found, list)
        for place, options in enumerate(found if listed else [found]):
            prefix = f"{section}.{place}" if listed else section
            for name in _STRENGTHS:
                # A strength of 0 has turned its term off on purpose.
                if isinstance(value := options.get(name), float) and value > 0:
                    yield f"{prefix}.{name}", _around(value, 100)
                elif name in options and value is None:  # Its default follows the objective.
                    usual = default_strength(scenario.model.objective)
                    yield f"{prefix}.{name}", _around(usual, 100)


def _axis(scenario: Scenario, key: str, text: str) -> SearchRange | SearchChoices:
    values = split_values(text)
    ends = _RANGE.fullmatch(text)
    if not key or not all(values) or (not ends and len(values) < 2):
        raise InputError("expected KEY=LOW..HIGH, KEY=log:LOW..HIGH or KEY=V1,V2")
    if key.partition(".")[0] not in _SEARCHABLE:
        raise InputError(f"only keys under {', '.join(_SEARCHABLE)} can be searched")
    tried = ends.groups()[1:] if ends else values
    loaded = [load_scenario(scenario, overrides=[f"{key}={value}"]) for value in tried]
    if not ends:
        return SearchChoices(tuple(dict.fromkeys(values)))
    low = float(ends[2])
    high = float(ends[3])
    log = bool(ends[1])
    if not low < high or not math.isfinite(high - low):
        raise InputError("the range must go from a lower number to a higher one")
    if log and low <= 0:
        raise InputError("a log range must start above 0")
    present = _value(scenario, key)
    start = present if isinstance(present, int | float) and low <= present <= high else None
    whole = all(isinstance(_value(end, key), int) for end in loaded)
    return SearchRange(low, high, log, whole, start)


def _value(scenario: Scenario, key: str, default: Any = None) -> Any:
    node: Any = scenario.model_dump(mode="json")
    with suppress(LookupError, TypeError, ValueError):
        for part in key.split("."):
            node = node[int(part) if isinstance(node, list) else part]
        return node
    return default
