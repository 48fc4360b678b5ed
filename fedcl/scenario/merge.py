"""Laying one layer over another. The schema says which keys are sections and which have a kind."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.registry import Registry
from fedcl.methods import Training

# Two ways to say one thing. A layer that uses one withdraws what lower layers said in the other.
_ALTERNATIVES = ({"epochs", "steps"}, {"per_round", "fraction"})


def merge(
    old: Mapping[str, Any], new: Mapping[str, Any], model: type[BaseModel] | None, folder: Path
) -> dict[str, Any]:
    """`new` over `old`, key by key, as values for `model`. Neither is changed."""
    merged = dict(old)
    for pair in _ALTERNATIVES:
        if model and pair <= set(model.model_fields) and any(new.get(k) is not None for k in pair):
            merged = {key: value for key, value in merged.items() if key not in pair}
    if model is Training and new.get("optimizer", "sgd") != "sgd":
        merged.pop("momentum", None)  # It belonged to the optimiser that is being replaced.
    for key, value in new.items():
        field = model.model_fields.get(key) if model else None
        if field and value is None and is_section(field.annotation):
            continue  # A heading whose keys are all commented out.
        with _under(key):
            merged[key] = _merge_value(merged.get(key), value, field, folder)
    return merged


def _merge_value(old: Any, new: Any, field: FieldInfo | None, folder: Path) -> Any:
    parts = list(_annotations(field))
    registry = next((part for part in parts if isinstance(part, Registry)), None)
    if registry and isinstance(old, registry.base) and len(registry.parts(old)) > 1:
        old = list(registry.parts(old))
    if _are_places(new) and (isinstance(old, list | tuple) or (registry and registry.combine)):
        return _merge_entries(old, new, field if registry else None, folder)
    if field and registry and isinstance(new, str | Mapping):
        return _merge_component(old, new, field, registry, folder)
    if not isinstance(new, Mapping):
        return new
    sections = [part for part in parts if is_section(part)]
    section = sections[0] if len(sections) == 1 else None
    if isinstance(old, str) and field is None:
        old = {"kind": old}
    old = _section_keys(old, section, folder)
    return merge({} if _changes_kind(old, new) else old, new, section, folder)


def _are_places(new: Any) -> bool:
    keys = map(str, new) if isinstance(new, Mapping) and new else [""]
    return all(re.fullmatch("[0-9]{1,9}", key) for key in keys)


def _merge_entries(
    old: Any, new: Mapping[str, Any], field: FieldInfo | None, folder: Path
) -> list[Any]:
    """A list with some entries changed, as `learner.0.strength=1` asks."""
    entries = list(old) if isinstance(old, list | tuple) else [old]
    for place, value in new.items():
        with _under(place):
            if int(place) >= len(entries):
                raise InputError(f"the list has {len(entries)} entries, numbered from 0")
            entries[int(place)] = _merge_value(entries[int(place)], value, field, folder)
    return entries


@contextmanager
def _under(key: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(error.message, f"{key}.{error.key}".rstrip(".")) from None


def unpack(options: BaseModel) -> dict[str, Any]:
    """The keys that were given to make `options`, so that defaults stay defaults."""
    given = options.model_fields_set | set(options.model_extra or ())
    # Parts stay objects until a layer reaches into them: one made in Python may have no name
    # under which it could be imported again.
    parts = {key: value for key, value in options if key in given and isinstance(value, BaseModel)}
    return {**options.model_dump(mode="json", include=given - set(parts)), **parts}


def _section_keys(value: Any, section: type[BaseModel] | None, folder: Path) -> Mapping[str, Any]:
    if section and isinstance(value, str | list):
        # A section may have a shorthand of its own, as in `network: 4g`.
        with suppress(ValidationError):
            value = section.model_validate(value, context={"base": folder})
    if isinstance(value, BaseModel):
        return unpack(value)
    return value if isinstance(value, Mapping) else {}


def _merge_component(
    old: Any, new: Any, field: FieldInfo, registry: Registry[Any], folder: Path
) -> dict[str, Any]:
    new = _spell_out(new, registry)
    if isinstance(old, list | tuple) and old and "kind" not in new:
        if len(old) > 1:
            key = str(next(iter(new), "kind"))
            raise InputError(f"this is set on a list. Name the entry, as in '0.{key}'", key)
        old = old[0]
    old = _spell_out(old, registry)
    if "kind" not in old:
        old = {**_spell_out(field.get_default(call_default_factory=True), registry), **old}
    model = _find(registry, new.get("kind", old.get("kind")), folder)
    if model and _changes_kind(old, new):
        former = _find(registry, old["kind"], folder)
        old = {k: v for k, v in old.items() if _carries_over(k, v, former, model)}
    return merge(old, new, model, folder)


def _carries_over(
    key: str, value: Any, former: type[Component] | None, model: type[Component]
) -> bool:
    """Whether an option of the `former` kind is kept when a layer changes the kind to `model`."""
    was = former.model_fields.get(key) if former else None
    if (field := model.model_fields.get(key)) is None:
        # A key that neither kind knows is a typo. It stays, to be reported.
        return was is None and former is not None and former.model_config["extra"] == "forbid"
    # Not a null that stood for "no value", nor what the new kind fixes, as int4 does its `bits`.
    unset = value is None and was is not None and was.default is None
    fixed = get_origin(field.annotation) is Literal and len(get_args(field.annotation)) == 1
    return not (unset or fixed)


def _spell_out(value: Any, registry: Registry[Any]) -> dict[str, Any]:
    if isinstance(value, str):
        return {"kind": value}
    if isinstance(value, registry.base):
        return unpack(registry.build(value))
    return dict(value) if isinstance(value, Mapping) else {}


def _find(registry: Registry[Any], kind: Any, folder: Path) -> type[Component] | None:
    try:
        return registry.find(kind, folder) if isinstance(kind, str) else None
    except InputError:
        return None  # Validation reports it, unless a later layer names another kind.


def _changes_kind(old: Mapping[str, Any], new: Mapping[str, Any]) -> bool:
    return "kind" in old and "kind" in new and old["kind"] != new["kind"]


def is_section(annotation: Any) -> bool:
    """Whether a field's type is a plain group of keys, as opposed to a value or a kind."""
    is_class = isinstance(annotation, type) and get_origin(annotation) is None
    return is_class and issubclass(annotation, BaseModel) and not issubclass(annotation, Component)


def _annotations(field: FieldInfo | None) -> Iterator[Any]:
    """Every type and marker in a field's annotation, through unions and `Annotated`."""
    pending = [field.annotation, *field.metadata] if field else []
    while pending:
        yield (part := pending.pop())
        if get_origin(part) not in (dict, Mapping):
            pending.extend(get_args(part))
