"""A scenario is a stack of layers, and each remembers where its keys were written."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fedcl.scenario.syntax import MAX_DEPTH, LocatedError, parse, read_text

Overrides = Iterable[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Layer:
    """Part of a scenario: the file, a preset, or one override."""

    values: Mapping[str, Any]
    origin: str = ""
    lines: Mapping[str, int] = field(default_factory=dict)

    @classmethod
    def read(cls, path: Path) -> "Layer":
        """The layer that a YAML file holds."""
        values, lines = parse(read_text(path), str(path))
        if values is None:
            raise LocatedError("the file is empty. Start with `data: digits`.", where=str(path))
        if not isinstance(values, dict):
            message = "expected lines of `key: value`, such as `data: digits`"
            raise LocatedError(message, where=f"{path}:1")
        return cls(values, str(path), lines)

    def without(self, *keys: str) -> "Layer":
        """A copy that lacks these top-level keys."""
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})

    def under(self, key: str, values: Mapping[str, Any]) -> "Layer":
        """The `values` that stand under a dotted key, as a layer that knows their lines."""
        lines = {k[len(key) + 1 :]: n for k, n in self.lines.items() if k.startswith(f"{key}.")}
        return Layer(values, self.origin, lines)

    def where(self, key: str) -> str:
        """The origin, with the line of the key or else of the nearest section around it."""
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return f"{self.origin}:{self.lines[key]}" if key else self.origin

    def depth(self, key: str) -> int:
        """How many parts of a dotted key this layer spells out."""
        node: Any = self.values
        parts = key.split(".")
        for depth, part in enumerate(parts):
            if isinstance(node, Mapping) and part in node:
                node = node[part]
            elif isinstance(node, list) or (isinstance(node, str) and part == "kind"):
                return len(parts)  # A list is replaced whole, and a bare word is a kind.
            else:
                return depth
        return len(parts)


def override_layers(overrides: Overrides) -> list[Layer]:
    """One layer for each `a.b=V`, or for each item of a mapping from dotted keys."""
    if isinstance(overrides, Mapping):
        return [_override(key, value, "overrides") for key, value in overrides.items()]
    layers = []
    for text in [overrides] if isinstance(overrides, str) else overrides:
        key, _, value = text.partition("=")
        origin = f"--set {text}"
        if not value.strip():
            raise LocatedError("expected KEY=VALUE, such as training.lr=0.1", where=origin)
        layers.append(_override(key, parse(value, origin, numbered=False)[0], origin))
    return layers


def _override(key: str, value: Any, origin: str) -> Layer:
    parts = [part.strip() for part in key.split(".")]
    if not all(parts) or len(parts) > MAX_DEPTH:
        raise LocatedError(f"'{key}' is not a dotted key such as training.lr", where=origin)
    for part in reversed(parts):
        value = {part: value}
    return Layer(value, origin)


def blame(layers: Sequence[Layer], key: str, fallback: Layer) -> str:
    """Where a key got its value: in the last of the layers that spell out the most of it."""
    layer = max(reversed(layers), key=lambda layer: layer.depth(key))
    return (layer if layer.depth(key) else fallback).where(key)
