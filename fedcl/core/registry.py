"""Names for components: the built-in ones, installed ones, and a user's `module:name`."""

from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic_core import CoreSchema, SchemaValidator, core_schema

from fedcl.core.errors import InputError, suggest
from fedcl.core.importing import admit_options, import_entry_point, import_object, record_class
from fedcl.core.options import Component, base_folder

IN_AN_APP = "flower-app"
"""The kind that a Flower app's run folder gives its data and its model. No scenario can use it."""
C = TypeVar("C", bound=Component)


class Registry(Generic[C]):
    """The kinds of one component. `Annotated[Base, registry]` is a scenario field that picks one.

    `group` names the entry points (`fedcl.<group>`) through which packages add kinds. `adapt`
    may claim a `module:name` that is not a subclass of `base`, by returning the class to wrap it.
    With `combine`, the field also takes a list. It makes one component of several, which gives
    them back as its `parts`.
    """

    def __init__(
        self,
        group: str,
        base: type[C],
        kinds: Mapping[str, type[C]],
        adapt: Callable[[str, Path], type[C] | None] = lambda kind, folder: None,
        combine: Callable[[Sequence[C]], C] | None = None,
    ) -> None:
        self.group = group
        self.base = base
        self.combine = combine
        self.kinds = dict(kinds)
        """The built-in classes, by kind."""
        self._adapt = adapt

    def names(self) -> list[str]:
        """The built-in kinds, and those that installed packages add."""
        return sorted({*self.kinds, *entry_points(group=f"fedcl.{self.group}").names})

    def build(self, given: Any, context: Any = None) -> C:
        """The component that a bare word, a mapping with `kind` or an instance stands for."""
        if isinstance(given, self.base) and len(self.parts(given)) > 1:
            given = self.parts(given)
        if not (self.combine and isinstance(given, list | tuple)):
            return self._build_one(given, context)
        if not given:
            raise InputError(f"the list is empty. {suggest('', self.names())}")
        # Through pydantic, so that a mistake's key has the entry's place in it.
        entry = core_schema.no_info_plain_validator_function(
            lambda entry: self._build_one(entry, context)
        )
        entries: list[C] = SchemaValidator(core_schema.list_schema(entry)).validate_python(given)
        return entries[0] if len(entries) == 1 else self.combine(entries)

    def parts(self, component: C) -> tuple[C, ...]:
        """The components that were combined into this one, or itself."""
        return tuple(getattr(component, "parts", (component,))) if self.combine else (component,)

    def _build_one(self, given: Any, context: Any) -> C:
        if isinstance(given, self.base):
            if given.kind:
                return given
            if ":" in (name := self._name(given)):
                record_class(name, type(given))
                admit_options(name, base_folder(context), given.model_extra or {})
            return given.model_copy(update={"kind": name})
        if isinstance(given, str):
            given = {"kind": given}
        if not isinstance(given, dict):
            raise InputError(f"expected a name, or a mapping with 'kind', not {given!r}")
        if not isinstance(given.get("kind"), str):
            raise InputError(f"needs a 'kind'. {suggest('', self.names())}")
        kind = given["kind"]
        folder = base_folder(context)
        built = self.find(kind, folder).model_validate(given, context=context)
        if built.model_extra is not None:
            admit_options(kind, folder, built.model_extra)
        return built

    def find(self, kind: str, folder: Path) -> type[C]:
        """The class of a kind. A `module:name` is looked for in `folder` first."""
        if kind in self.kinds:
            return self.kinds[kind]
        if ":" in kind:
            found = self._adapt(kind, folder) or import_object(kind, folder)
        elif installed := entry_points(group=f"fedcl.{self.group}", name=kind):
            found = import_entry_point(installed[kind].value)
        elif kind == IN_AN_APP:
            cause = "this is a Flower app's run, whose rows and model are on its nodes"
            cure = "Load its weights into your own model, or go on with `start(out=...)`."
            raise InputError(f"{cause}. {cure}", "kind")
        else:
            raise InputError(f"unknown kind '{kind}'. {suggest(kind, self.names())}", "kind")
        if not (isinstance(found, type) and issubclass(found, self.base)):
            raise InputError(f"'{kind}' is not a subclass of {self.base.__name__}", "kind")
        return found

    def _name(self, component: C) -> str:
        cls = type(component)
        import_path = f"{cls.__module__}:{cls.__qualname__}"
        return next((name for name, known in self.kinds.items() if known is cls), import_path)

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> CoreSchema:
        return core_schema.with_info_plain_validator_function(
            lambda given, info: self.build(given, info.context),
            serialization=core_schema.plain_serializer_function_ser_schema(
                self._dump, info_arg=True
            ),
        )

    def _dump(self, component: C, info: core_schema.SerializationInfo) -> Any:
        dumps = [p.model_dump(mode=info.mode, context=info.context) for p in self.parts(component)]
        return dumps if len(dumps) > 1 else dumps[0]
