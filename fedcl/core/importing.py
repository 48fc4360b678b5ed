"""Imports a user's `module:name`. All own code enters here, and `trust` admits each piece first."""

import hashlib
import importlib
import importlib.util
import json
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pydantic_core import to_jsonable_python

from fedcl.core import in_memory
from fedcl.core.code_hash import INSTALLED
from fedcl.core.errors import InputError, suggest
from fedcl.core.trust import UntrustedError, admit, opened_folder


def import_object(reference: str, folder: Path) -> Any:
    """What `module:name` names, from a file in `folder`, an installed module, or this process."""
    if reference.startswith(in_memory.PREFIX):
        return in_memory.find(reference, folder, opened_folder())
    module_name, _, name = reference.rpartition(":")
    file = file_of(reference, folder)
    opened = opened_folder()
    if not _exists(file):
        admit(f"'{reference}' (there is no {file})", _named(reference), opened)
        with _importing(f"'{module_name}' (there is no {file})"):
            module = _import_by_name(module_name, opened)
        return _member(module, module_name, name)
    with _importing(str(file)):
        module = _import_file(file, opened)
    found = _member(module, module_name, name)
    # A known file also holds all that it imports, such as `system` after `from os import system`.
    if getattr(found, "__module__", None) != module.__name__:
        admit(f"'{reference}', which {file} does not define", _named(reference), opened)
    return found


def import_entry_point(reference: str) -> Any:
    """What an installed package offers under a plain name. No file stands in for its module."""
    module_name, _, name = reference.rpartition(":")
    with _importing(f"'{module_name}'"):
        module = importlib.import_module(module_name)
    return _member(module, module_name, name)


def admit_options(reference: str, folder: Path, options: Mapping[str, Any]) -> None:
    """The arguments of an installed callable decide what it does, so they count as code."""
    if reference.rpartition(":")[0] in sys.modules and not _exists(file_of(reference, folder)):
        text = json.dumps(to_jsonable_python(options, fallback=repr), sort_keys=True)
        admit(f"'{reference}' with the options {text}", _named(reference + text), opened_folder())


def record_class(reference: str, cls: type) -> None:
    """Put on record the class of an instance that was given in Python, in place of its name."""
    admit(reference, _named(reference), None)
    if file := getattr(sys.modules.get(cls.__module__), "__file__", None):
        with suppress(OSError):
            admit(file, Path(file).read_bytes(), None)
        _record_imported(Path(file).parent)


def file_of(reference: str, folder: Path) -> Path:
    """The file in `folder` that `module:name` would name, whether or not it is there."""
    return folder / f"{reference.rpartition(':')[0].removesuffix('.py').replace('.', '/')}.py"


def _exists(file: Path) -> bool:
    return os.path.isfile(file)  # noqa: PTH113 (pathlib raises for a name that is too long)


def _named(reference: str) -> bytes:
    """The identity of code that is known by its name. No source file holds a NUL."""
    return f"\0{reference}".encode(errors="backslashreplace")


@contextmanager
def _importing(where: str) -> Iterator[None]:
    try:
        yield
    except UntrustedError:
        raise
    except Exception as error:
        cause = f"cannot import {where}: {type(error).__name__}: {error}"
        raise InputError(cause, "kind") from error


def _member(module: ModuleType, module_name: str, name: str) -> Any:
    if not hasattr(module, name):
        public = [n for n in vars(module) if not n.startswith("_")]
        raise InputError(f"'{module_name}' has no '{name}'. {suggest(name, public)}", "kind")
    return getattr(module, name)


def _import_file(file: Path, opened: Path | None) -> ModuleType:
    source = file.read_bytes()
    admit(str(file), source, opened)
    # Named by place and content, so that two scenarios' `model.py` never stand in for each other.
    name = f"{file.stem}_{hashlib.sha256(bytes(file.resolve()) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        loader = _SourceLoader(name, str(file), source)
        spec = importlib.util.spec_from_file_location(name, file, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            with _Neighbours(file.parent.absolute(), opened).importable():
                loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
        if opened is None:
            _record_imported(file.parent.absolute())
    return sys.modules[name]


def _import_by_name(name: str, opened: Path | None) -> ModuleType:
    """Python also finds modules that are not installed, such as those in the working directory.
    Their name says nothing of their content, so they are admitted as own files are."""
    folder = _loose_folder(name.partition(".")[0])
    if folder is None:
        return importlib.import_module(name)
    with _Neighbours(folder, opened).importable():
        module = importlib.import_module(name)
    if opened is None:
        _record_imported(folder)
    return module


def _loose_folder(top: str) -> Path | None:
    """The entry of `sys.path` that holds a top-level module, unless the module is installed."""
    spec = PathFinder.find_spec(top) if top.isidentifier() else None
    if spec is None:
        return None
    folder = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""]))).parent
    standard = folder.is_relative_to(sysconfig.get_path("stdlib"))
    return None if standard or folder.name in INSTALLED else folder.absolute()


def _record_imported(folder: Path) -> None:
    """A script may have imported modules of this folder itself, before it called fedcl."""
    prefix = str(folder)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.startswith(prefix) and _lies_in(folder, name, file):
            with suppress(OSError):
                admit(file, Path(file).read_bytes(), None)


def _lies_in(folder: Path, module: str, place: str) -> bool:
    """Whether a module comes from `folder` itself, and not from an environment inside it."""
    top = module.partition(".")[0]
    path = Path(place)
    if top == "fedcl" or path == folder or not path.is_relative_to(folder):
        return False
    return path.relative_to(folder).parts[0].partition(".")[0] == top


class _SourceLoader(SourceFileLoader):
    """Runs the source that was admitted. Bytecode in `__pycache__` could hold anything else."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self._source, self.path)


class _Neighbours:
    """An import finder that admits each module which an own file imports from its folder."""

    def __init__(self, folder: Path, opened: Path | None) -> None:
        self.folder = folder
        self.opened = opened
        self._on_path = False
        self._packages: set[str] = set()
        self._refusal: UntrustedError | None = None

    @contextmanager
    def importable(self) -> Iterator[None]:
        """Within this block, the folder's modules can be imported by their names."""
        sys.path.insert(0, str(self.folder))
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        self._on_path = True
        try:
            yield
        finally:
            self._on_path = False
            sys.path.remove(str(self.folder))
            if not self._packages:  # a package's modules can still be imported later
                sys.meta_path.remove(self)
            if self._refusal:  # the importing file may have caught it
                raise self._refusal

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """Python calls this for each import. None leaves the module to the usual finders."""
        if not (self._on_path or name.partition(".")[0] in self._packages):
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        places = [spec.origin] if spec.origin else spec.submodule_search_locations or []
        if not any(_lies_in(self.folder, name, place) for place in places):
            return None
        if spec.submodule_search_locations is not None:
            self._packages.add(name)
        if spec.origin:
            content = Path(spec.origin).read_bytes()
            try:
                admit(spec.origin, content, self.opened)
            except UntrustedError as refusal:
                self._refusal = refusal
                raise
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceLoader(name, spec.origin, content)
        return spec
