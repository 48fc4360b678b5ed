"""A method's name, as layers: the shipped preset, then what the scenario's `methods` adds."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedcl.core.errors import InputError, suggest
from fedcl.scenario.layers import Layer
from fedcl.scenario.shipped import shipped_presets
from fedcl.scenario.syntax import LocatedError

# These say what a preset is. They are not settings for the scenario that uses it.
_ABOUT = ("name", "description", "method", "methods", "base")


def preset_layers(name: Any, sources: Sequence[Layer], using: tuple[str, ...] = ()) -> list[Layer]:
    """The layers of method `name`, lowest first. `sources` may hold `methods` that refine it."""
    shipped = shipped_presets()
    known = {*shipped, *(str(own) for source in sources for own in _methods(source))}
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
    layers += [_refinement(source, name) for source in sources if name in _methods(source)]
    parents = []
    if child := next((layer for layer in reversed(layers) if "method" in layer.values), None):
        try:
            parents = preset_layers(child.values["method"], sources, (*using, name))
        except LocatedError:
            raise
        except InputError as error:
            raise LocatedError(error.message, error.key, child.where(error.key)) from None
    return parents + [layer.without(*_ABOUT) for layer in layers]


def _methods(source: Layer) -> Mapping[str, Any]:
    methods = source.values.get("methods") or {}
    if not isinstance(methods, Mapping):
        message = "expected a mapping from a method's name to its settings"
        raise LocatedError(message, "methods", source.where("methods"))
    return methods


def _refinement(source: Layer, name: str) -> Layer:
    key, values = f"methods.{name}", _methods(source)[name]
    if not isinstance(values, Mapping):
        message = "expected a mapping of settings, such as {learner: ewc}"
        raise LocatedError(message, key, source.where(key))
    lines = {k[len(key) + 1 :]: n for k, n in source.lines.items() if k.startswith(f"{key}.")}
    return Layer(values, source.origin, lines)
