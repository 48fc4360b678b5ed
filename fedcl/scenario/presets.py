"""A method's name, as layers: the shipped preset, then what the scenario's `methods` adds."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedcl.core.errors import InputError, suggest
from fedcl.scenario.layers import Layer
from fedcl.scenario.shipped import shipped_presets
from fedcl.scenario.syntax import LocatedError

# These say what a preset is. They are not settings for the scenario that uses it.
_ABOUT = ("name", "description", "method", "methods", "tuned", "untuned", "base")


def preset_layers(name: Any, sources: Sequence[Layer], using: tuple[str, ...] = ()) -> list[Layer]:
    """The layers of method `name`, lowest first. `sources` may hold `methods` that refine it."""
    shipped = shipped_presets()
    known = {*shipped, *(str(method) for source in sources for method in _methods(source))}
    if isinstance(name, str) and name not in known and ":" in name:
        raise InputError(
            f"a method is a preset, not a class. Set `learner` or `strategy` to '{name}', as in "
            f"--set learner={name}",
            "method",
        )
    if not isinstance(name, str) or name not in known:
        raise InputError(f"unknown method '{name}'. {suggest(name, known)}", "method")
    if name in using:
        raise InputError(f"'{name}' is built on itself: {' -> '.join((*using, name))}", "method")

    layers = [Layer.read(shipped[name])] if name in shipped else []
    layers += _refinements(name, sources)
    parents = []
    if child := next((layer for layer in reversed(layers) if "method" in layer.values), None):
        try:
            parents = preset_layers(child.values["method"], sources, (*using, name))
        except LocatedError:
            raise
        except InputError as error:
            raise LocatedError(error.message, error.key, child.where(error.key)) from None
    return parents + [layer.without(*_ABOUT) for layer in layers]


def chosen_layers(name: Any, file: Layer, flags: Sequence[Layer], complete: bool) -> list[Layer]:
    """The layers below `flags` when `--method` chooses `name`, lowest first.

    A `complete` file holds its own method's settings already, and its `tuned` those of other
    methods. The preset is not laid over either, because it would reset what was tuned.
    """
    refined = [layer.without(*_ABOUT) for layer in _refinements(name, flags)]
    if complete and name == file.values.get("method"):
        return [file, *refined]
    if isinstance(name, str) and name in (tuned := _methods(file, "tuned")):
        winner = _settings(file, f"tuned.{name}", tuned[name]).without(*_ABOUT)
        return [file.without("strategy", "learner", *winner.values), winner, *refined]
    untuned = _settings(file, "untuned", file.values.get("untuned") or {}).without(*_ABOUT)
    plain = [file.without(*untuned.values), untuned] if untuned.values else [file]
    return [
        *(layer.without("strategy", "learner") for layer in plain),
        *preset_layers(name, [file, *flags]),
    ]


def _methods(source: Layer, key: str = "methods") -> Mapping[str, Any]:
    methods = source.values.get(key) or {}
    if not isinstance(methods, Mapping):
        message = "expected a mapping from a method's name to its settings"
        raise LocatedError(message, key, source.where(key))
    return methods


def _refinements(name: Any, sources: Sequence[Layer]) -> list[Layer]:
    return [
        _settings(source, f"methods.{name}", _methods(source)[name])
        for source in sources
        if isinstance(name, str) and name in _methods(source)
    ]


def _settings(source: Layer, key: str, values: Any) -> Layer:
    if not isinstance(values, Mapping):
        message = "expected a mapping of settings, such as {learner: ewc}"
        raise LocatedError(message, key, source.where(key))
    return source.under(key, values)
