"""Typed sections of a scenario."""

import ast
import inspect
import os
import textwrap
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
    model_validator,
)

from fedcl.core.errors import InputError, suggest


class Options(BaseModel):
    """A frozen mapping of documented keys. A field's docstring is its documentation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            field = cls.model_fields.get(key)
            if field is None and cls.model_config.get("extra") == "forbid":
                known = set(cls.model_fields) - ({"kind"} & set(given))
                raise InputError(f"unknown key. {suggest(key, known)}", str(key))
            # pydantic would read `true` as the number 1.
            if field and isinstance(value, bool) and not _admits_bool(field.annotation):
                word = str(value).lower()
                if word not in get_args(field.annotation):
                    raise InputError(f"{word} is not a value that it takes", key)
                given = given | {key: word}  # A choice that YAML took for a boolean.
        return given


class Component(Options):
    """A part that a scenario picks by `kind`. Its fields are its options."""

    kind: str = ""


def declared(component: Component, name: str) -> Any:
    """What the component's class itself declares under `name`, or None.

    A declaration is not inherited, because a subclass can change what it vouches for.
    """
    return vars(type(component)).get(name)


def documentation(cls: type[Options], name: str) -> str | None:
    """A field's description, or else its docstring in the class that declares the field.

    pydantic can read the docstrings itself, but does so at import, for a second in every command.
    """
    owner = next(base for base in cls.__mro__ if name in inspect.get_annotations(base))
    return cls.model_fields[name].description or _docstrings(owner).get(name)


@cache
def _docstrings(cls: type) -> dict[str, str]:
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                found[name] = text
    return found


def as_written(value: Any) -> Any:
    """A field's default in the form that a scenario would give it, such as a kind's bare name."""
    return Field(default=value, validate_default=True)


def _admits_bool(annotation: Any) -> bool:
    return annotation in (bool, Any) or any(map(_admits_bool, get_args(annotation)))


def base_folder(context: Any) -> Path:
    """The folder in which a scenario's relative paths and own modules are looked up."""
    return Path((context or {}).get("base") or ".")


def _resolve(path: Path, info: ValidationInfo) -> Path:
    # pathlib would raise for an unknown `~user` or a loop of links. The reader reports those.
    return Path(os.path.realpath(base_folder(info.context) / os.path.expanduser(path)))  # noqa: PTH111


def _write_path(path: Path, info: SerializationInfo) -> str:
    return "" if (info.context or {}).get("portable") else str(path)


LocalPath = Annotated[Path, AfterValidator(_resolve), PlainSerializer(_write_path)]
"""A path relative to the scenario file. It is left out of a dump with `portable` in its context."""
