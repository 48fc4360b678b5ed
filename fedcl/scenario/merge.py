"""Laying one layer over another. The schema says which keys are sections and which have a kind."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.registry import Registry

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
    for key, value in new.items():
        field = model.model_fields.get(key) if model else None
        parts = list(_annotations(field))
        registry = next((part for part in parts if isinstance(part, Registry)), None)
        before = merged.get(key)
        if field and registry and isinstance(value, str | Mapping):
            merged[key] = _merge_component(before, value, field, registry, folder)
        elif field and value is None and _is_section(field.annotation):
            continue  # A heading whose keys are all commented out.
        elif isinstance(value, Mapping):
            sections = [part for part in parts if _is_section(part)]
            section = sections[0] if len(sections) == 1 else None
            if isinstance(before, str) and field is None:
                before = {"kind": before}
            before = _section_keys(before, section, folder)
            merged[key] = merge(
                {} if _changes_kind(before, value) else before, value, section, folder
            )
        else:
            merged[key] = value
    return merged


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
    old, new = _spell_out(old, registry), _spell_out(new, registry)
    if "kind" not in old:
        old = {**_spell_out(field.get_default(call_default_factory=True), registry), **old}
    model = _find(registry, new.get("kind", old.get("kind")), folder)
    if model and _changes_kind(old, new):
        former = _find(registry, old["kind"], folder)
        # A key that neither kind knows is a typo. It stays, to be reported.
        strict = former.model_fields if former and former.model_config["extra"] == "forbid" else old
        old = {k: v for k, v in old.items() if k in model.model_fields or k not in strict}
    return merge(old, new, model, folder)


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


def _is_section(annotation: Any) -> bool:
    is_class = isinstance(annotation, type) and get_origin(annotation) is None
    return is_class and issubclass(annotation, BaseModel) and not issubclass(annotation, Component)


def _annotations(field: FieldInfo | None) -> Iterator[Any]:
    """Every type and marker in a field's annotation, through unions and `Annotated`."""
    pending = [field.annotation, *field.metadata] if field else []
    while pending:
        yield (part := pending.pop())
        if get_origin(part) not in (dict, Mapping):
            pending.extend(get_args(part))
