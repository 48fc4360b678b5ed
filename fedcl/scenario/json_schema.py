"""The scenario as a JSON Schema (draft 7, which editors know best).

It describes a file as it is written, shorthands included. No key is required, because a preset or
`--set` may supply it.
"""

import inspect
from collections.abc import Sequence
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from pydantic import BeforeValidator, TypeAdapter, WrapValidator
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from fedcl.core.options import Component, Options, documentation
from fedcl.core.registry import Registry
from fedcl.network import Network, units
from fedcl.network.distributions import DISTRIBUTIONS, Distribution, PerClient
from fedcl.network.links import PROFILES
from fedcl.scenario.merge import is_section
from fedcl.scenario.schema import Scenario

Schema = dict[str, Any]

_AMOUNT = r"^\s*\+?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*"
_TIME = "([mu\N{MICRO SIGN}\N{GREEK SMALL LETTER MU}]?s|sec|min|h|d|(second|minute|hour|day)s?)"
_RATE = "([KMGT]i|[kKMGT])?([bB]([iI][tT]|[yY][tT][eE])[sS]?|[bB])(/s|ps)"
_UNITS: dict[Any, tuple[str, Schema | None, str]] = {  # a title, a bare number, and text
    units.parse_duration: ("time", {"minimum": 0}, rf"{_AMOUNT}{_TIME}?\s*$"),
    units.parse_latency: ("time", {"const": 0}, rf"{_AMOUNT}{_TIME}\s*$|^0$"),
    units.parse_rate: ("rate", None, rf"{_AMOUNT}{_RATE}\s*$|^{units.UNLIMITED}$"),
    units.parse_speed: ("number", {"exclusiveMinimum": 0}, rf"{_AMOUNT}$|^{units.UNLIMITED}$"),
}
_OWN_KIND = {"type": "string", "pattern": r"^.+:\w+$", "description": "Own code, as module:name."}


def json_schema(installed: bool = True) -> Schema:
    """The schema of a scenario file. `installed` adds the kinds that other packages provide."""
    writer = _Writer(installed)
    root = writer.options(Scenario)
    root["properties"]["methods"]["additionalProperties"] = {"$ref": "#"}
    heading = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "fedcl scenario"}
    return heading | root | {"definitions": writer.definitions}


class _Writer:
    """Turns option classes into JSON Schema, and collects a definition for each group of kinds."""

    def __init__(self, installed: bool) -> None:
        self.installed = installed
        self.definitions: dict[str, Schema] = {}

    def options(self, cls: type[Options]) -> Schema:
        return {
            "description": _summary(cls),
            "type": "object",
            "properties": {name: self._field(cls, name) for name in cls.model_fields},
            "additionalProperties": cls.model_config.get("extra") != "forbid",
        }

    def _field(self, cls: type[Options], name: str) -> Schema:
        field = cls.model_fields[name]
        validators = cls.__pydantic_decorators__.field_validators.values()
        lenient = any(name in v.info.fields and v.info.mode != "after" for v in validators)
        schema = self._value(field.annotation, field.metadata, lenient)
        if (cls, name) == (Network, "profile"):
            schema = {"anyOf": [*_profiles(), {"type": "null"}]}
        if name == "availability" and lenient:
            schema = {"anyOf": [schema, {"type": "number", "minimum": 0, "maximum": 1}]}
        if "$ref" in schema:  # Draft 7 ignores what stands beside a reference.
            schema = {"anyOf": [schema]}
        if description := documentation(cls, name):
            schema["description"] = " ".join(description.split())
        if field.is_required():
            schema["x-required"] = True
        elif field.default_factory is None and name != "kind" and not is_section(field.annotation):
            schema["default"] = to_jsonable_python(field.default)
        return schema

    def _value(self, annotation: Any, marks: Sequence[Any] = (), lenient: bool = False) -> Schema:
        """`lenient` says that a validator sees the value first, and takes one item for a list."""
        origin = get_origin(annotation)
        args = get_args(annotation)
        if origin is Annotated:
            more = [m for a in args[1:] for m in (a.metadata if isinstance(a, FieldInfo) else [a])]
            return self._value(args[0], [*more, *marks], lenient)
        for mark in marks:
            if isinstance(mark, Registry):
                return self._registry(mark)
            if isinstance(mark, PerClient):
                one = _amount(mark.parse)
                kinds = self._kinds("distributions", Distribution, DISTRIBUTIONS, [], is_open=False)
                return {"anyOf": [one, {"type": "array", "items": one}, kinds]}
            if isinstance(mark, BeforeValidator | WrapValidator):
                if mark.func in _UNITS:
                    return _amount(mark.func)
                if is_section(annotation) and mark.json_schema_input_type is str:
                    return {"anyOf": [{"type": "string"}, self._value(annotation)]}
                lenient = True
        if origin in (Union, UnionType):
            arms = [self._value(a, () if a is NoneType else marks, lenient) for a in args]
            return {"anyOf": [one for arm in arms for one in arm.get("anyOf", [arm])]}
        if origin is list or (origin is tuple and args[-1] is ...):
            item = self._value(args[0])
            listed = {"type": "array", "items": item}
            single = lenient and item.get("type") != "array"
            return {"anyOf": [item, listed]} if single else listed
        if origin is dict:
            return {"type": "object", "additionalProperties": self._value(args[1])}
        if is_section(annotation):
            # A heading whose keys are all commented out is null.
            section = self.options(annotation) | {"type": ["object", "null"]}
            return {"anyOf": [section, *_profiles()]} if annotation is Network else section
        leaf: Any = Annotated[(annotation, *marks)] if marks else annotation
        schema = TypeAdapter(leaf).json_schema()
        if origin is tuple and lenient:
            return {"anyOf": [self._value(args[0]), schema]}
        if "true" in schema.get("enum", ()):  # Without quotes, YAML reads that choice as a boolean.
            return {"enum": [*schema["enum"], True]}
        return schema

    def _registry(self, registry: Registry[Any]) -> Schema:
        others = [n for n in registry.names() if n not in registry.kinds] if self.installed else []
        one = self._kinds(registry.group, registry.base, registry.kinds, others, is_open=True)
        listed = {"type": "array", "items": one, "minItems": 1}
        return {"anyOf": [one, listed]} if registry.combine else one

    def _kinds(
        self,
        group: str,
        base: type[Component],
        kinds: dict[str, Any],
        others: list[str],
        *,
        is_open: bool,
    ) -> Schema:
        """`is_open` allows bare words and `module:name`, and a mapping that leaves its kind out."""
        if group not in self.definitions:
            self.definitions[group] = {}  # Before those inside it, in the order of the scenario.
            each = {name: self.options(cls) for name, cls in kinds.items()}
            words = [{"const": name, "description": s["description"]} for name, s in each.items()]
            choices: list[Schema] = [*words, *({"const": name} for name in others)]
            if is_open:
                choices.append(_OWN_KIND)
            word = {"anyOf": choices}
            rules = [{"if": _has_kind({"const": name}), "then": s} for name, s in each.items()]
            keys = sorted({key for schema in each.values() for key in schema["properties"]})
            # The kind that is in force may come from a preset, so any kind's keys may be meant.
            unnamed = {"propertyNames": {"enum": keys}} if is_open else False
            self.definitions[group] = {
                "type": ["string", "object"] if is_open else "object",
                "if": {"type": "string"},
                "then": word,
                "else": {"if": _has_kind({}), "else": unnamed},
                "properties": {"kind": word},
                "allOf": rules,
                "x-shared": [name for name in base.model_fields if name != "kind"],
            }
        return {"$ref": f"#/definitions/{group}"}


def _has_kind(kind: Schema) -> Schema:
    return {"type": "object", "required": ["kind"], "properties": {"kind": kind}}


def _amount(parse: Any) -> Schema:
    title, bare, pattern = _UNITS[parse]
    text = {"title": title, "type": "string", "pattern": pattern}
    return {"anyOf": [{"title": title, "type": "number", **bare}, text]} if bare else text


def _profiles() -> list[Schema]:
    name = {"enum": [*PROFILES, *map(str.upper, PROFILES)], "title": "profile"}
    return [name, {"type": "array", "items": name}]


def _summary(cls: type) -> str:
    return " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())
