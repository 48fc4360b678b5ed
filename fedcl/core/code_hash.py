"""Hashes a function or a class as it is in memory, where no file says what it does.

The hash follows names from one own function or class to the next. What is installed counts by its
name. Nothing here is stored or loaded: `__reduce_ex__` only lists an object's parts.
"""

import dis
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

INSTALLED = ("site-packages", "dist-packages")
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str)
_ROUTINES = (FunctionType, staticmethod, classmethod, property)


class CodeHash(NamedTuple):
    """What tells one function or class from another."""

    definition: str
    """Covers the code and the constants that it reads. Running the code does not change this."""
    whole: str | None
    """Also covers the lists, tensors and other objects that it reads. None if one is opaque."""


def hash_code(code: Any) -> CodeHash:
    """The hashes of a function, a class or another callable. Other processes get the same ones."""
    definition = _Hasher(with_state=False).hash(code)
    try:
        return CodeHash(definition, _Hasher(with_state=True).hash(code))
    except Exception:  # An object that cannot list its parts may raise anything.
        return CodeHash(definition, None)


class _Hasher:
    """Walks from a value to all that it refers to."""

    def __init__(self, with_state: bool) -> None:
        self._with_state = with_state

    def hash(self, start: Any) -> str:
        sha = hashlib.sha256()
        # By id, each object's number in the walk. It is kept, so that no other takes its id.
        seen: dict[int, tuple[int, Any]] = {}
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if type(value) in _CONSTANTS:
                sha.update(f"{value!a};".encode())
            elif type(value) is bytes:
                sha.update(hashlib.sha256(value).digest())
            elif type(value) is tuple:
                sha.update(f"({len(value)};".encode())
                waiting += value
            elif id(value) in seen:
                sha.update(f"#{seen[id(value)][0]};".encode())
            else:
                seen[id(value)] = len(seen), value
                waiting.append((type(value).__qualname__, *self._parts(value)))
        return sha.hexdigest()

    def _parts(self, value: Any) -> tuple[Any, ...]:
        match value:
            case CodeType():
                arguments = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
                return value.co_code, value.co_consts, value.co_names, arguments
            case FunctionType():
                return self._parts_of_function(value)
            case type() if _is_own_class(value):
                return value.__name__, value.__bases__, self._members(value)
            case type():
                return (type.__repr__(value),)
            case ModuleType() if _is_own(value.__name__):
                return self._members(value)
            case ModuleType():
                return (value.__name__,)
            case BuiltinFunctionType():
                return value.__module__, value.__qualname__, value.__self__
            case MethodType():
                return value.__func__, value.__self__
            case staticmethod() | classmethod():
                return (value.__func__,)
            case property():
                return value.fget, value.fset
            case partial():
                return value.func, value.args, tuple(value.keywords.items())
            case frozenset():  # Its order differs from one process to the next.
                return tuple(sorted(value, key=repr))
        wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
        return type(value), wrapped, *(_state(value) if self._with_state else ())

    def _parts_of_function(self, function: FunctionType) -> tuple[Any, ...]:
        code = function.__code__
        read = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The variable has no value yet.
                read[name] = cell.cell_contents
        if not _is_own(function.__globals__.get("__name__")):
            return function.__module__, function.__qualname__, tuple(read.items())
        for name in _names(code, "LOAD_GLOBAL", "LOAD_NAME"):
            if name in function.__globals__:
                read[name] = function.__globals__[name]
        for name in _names(code, "IMPORT_NAME"):
            with suppress(Exception):  # Calling the function reports it.
                read[name] = import_module(name)
        if not self._with_state:
            for name in _names(code, "STORE_GLOBAL", "STORE_DEREF"):
                read.pop(name, None)
        defaults = function.__defaults__, tuple((function.__kwdefaults__ or {}).items())
        return code, defaults, tuple(read.items())

    def _members(self, owner: type | ModuleType) -> tuple[Any, ...]:
        """Python's own entries are left out, and so are counters and caches without the state."""
        members = {
            name: member
            for name, member in vars(owner).items()
            if isinstance(member, _ROUTINES) or not name.startswith(("__", "_abc_"))
        }
        if not self._with_state:
            for function in [m for m in members.values() if isinstance(m, FunctionType)]:
                for name in _names(function.__code__, "STORE_ATTR", "STORE_GLOBAL"):
                    members.pop(name, None)
        return tuple(members.items())


def _state(value: Any) -> tuple[Any, ...]:
    """The content of an object that is no code."""
    import torch  # here, because the commands import this module before they need torch

    if isinstance(value, torch.Tensor):
        content = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return str(value.dtype), tuple(value.shape), value.requires_grad, content
    if isinstance(value, set):
        return (frozenset(value),)
    if isinstance(value, Mapping):
        return tuple(value.items()), getattr(value, "__dict__", None)
    reduced = value.__reduce_ex__(4)
    if isinstance(reduced, str):
        return getattr(value, "__module__", None), reduced
    return tuple(tuple(part) if isinstance(part, Iterator) else part for part in reduced)


def _names(code: CodeType, *operations: str) -> Iterator[str]:
    """The names on which the code, or code that is nested in it, performs these operations."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in operations:
            yield instruction.argval
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant, *operations)


def _is_own_class(cls: type) -> bool:
    if cls.__module__ == "__main__" or hasattr(sys.modules.get(cls.__module__), "__file__"):
        return _is_own(cls.__module__)
    # No file defines it. It was made by `exec` if it is written in Python, and else is built in.
    return any(isinstance(member, FunctionType) for member in vars(cls).values())


def _is_own(module: str | None) -> bool:
    """Whether a module is the user's, and not part of Python, of fedcl or of a package."""
    found = sys.modules.get(module or "")
    if found is None or module == "__main__":
        return True
    top = found.__name__.partition(".")[0]
    file = getattr(sys.modules.get(top), "__file__", None) or vars(found).get("__file__")
    if file is None:
        return top not in sys.stdlib_module_names
    is_standard = Path(file).is_relative_to(sysconfig.get_path("stdlib"))
    return not (top == "fedcl" or is_standard or set(Path(file).parts).intersection(INSTALLED))
