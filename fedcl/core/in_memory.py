"""Data and model functions that were given as Python objects, under names that a scenario can hold.

Each name has the form `module:name`, so that the rest of fedcl treats the object as own code. Only
the name is written to a run's folder, and it means something in this process alone.
"""

import os
import re
import secrets
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from fedcl.core.code_hash import hash_code
from fedcl.core.errors import InputError
from fedcl.core.trust import UntrustedError

PREFIX = "in-memory:"
"""No module can have this name."""
DATA = f"{PREFIX}data"
"""The last part of the path of any data, which a run records as it would a file's name."""
_FUNCTION = re.compile(rf"({PREFIX}\w+_([0-9a-f]{{12}}))_[0-9a-f]{{12}}")
"""A function's name ends in the hash of its definition, and then in that of all it reads."""
_HASH_LENGTH = 12
_PROCESS = secrets.token_hex(8)


@dataclass(frozen=True, eq=False, repr=False)
class HeldData:
    """Keeps data findable. Scenarios and results refer to this, so the data goes when they do."""

    data: Any
    path: str

    def __deepcopy__(self, memo: Any) -> Self:
        return self


_data: WeakValueDictionary[str, HeldData] = WeakValueDictionary()
"""By the folder in its path."""
_functions: dict[str, Any] = {}
"""By name. They stay, as imported modules do."""


def hold_data(data: Any) -> HeldData:
    """Give the data a path, at which it is found for as long as the result is kept."""
    for held in _data.values():
        if held.data is data:
            return held
    folder = secrets.token_hex(8)
    held = _data[folder] = HeldData(data, f"{os.sep}{folder}{os.sep}{DATA}")
    return held


def held_at(path: Path) -> HeldData | None:
    """The data at this path, if it is in memory."""
    return _data.get(path.parent.name) if path.name == DATA else None


def hold_function(function: Any) -> str:
    """Give a function or a class its name. The same code has the same name in any process."""
    hashes = hash_code(function)
    whole = hashes.whole or hash_code((_PROCESS, id(function))).definition
    named = function.func if isinstance(function, partial) else function
    words = re.sub(r"\W", "", getattr(named, "__name__", type(named).__name__)) or "model"
    name = f"{PREFIX}{words}_{hashes.definition[:_HASH_LENGTH]}_{whole[:_HASH_LENGTH]}"
    _functions[name] = function
    return name


def hold_function_again(name: str, function: Any, run: Path, trust_code: bool) -> None:
    """Let a function answer to the `name` under which a stored `run` had its model."""
    if not trust_code:
        _check_definition(name, function, run)
    _functions[name] = function


def is_function(name: str) -> bool:
    """Whether this text is the name of a function in memory."""
    return _FUNCTION.fullmatch(name) is not None


def by_definition(name: str) -> str:
    """A function's name without its last hash, which running it may change. Other text stays."""
    found = _FUNCTION.fullmatch(name)
    return found[1] if found else name


def find(name: str, folder: Path, opened: Path | None) -> Any:
    """The object of this name. For an `opened` run, a function must be as it was in the run."""
    if name == DATA:
        if (held := held_at(folder / name)) is None:
            raise InputError(
                "this data was given as a Python object, and no folder holds a copy of it. Give "
                "it again in Python, as in fedcl.resume(path, data=frame), or in the scenario."
            )
        return held.data
    if name not in _functions:
        raise InputError(
            f"'{_words(name)}' was given as a Python object, and no folder holds a copy of it. "
            "Give it again in Python, as in fedcl.load_run(path, model=function) or "
            "fedcl.resume(path, model=function), or in the scenario.",
            "kind",
        )
    if opened is not None:
        _check_definition(name, _functions[name], opened)
    return _functions[name]


def _check_definition(name: str, function: Any, run: Path) -> None:
    found = _FUNCTION.fullmatch(name)
    if found is None or not hash_code(function).definition.startswith(found[2]):
        raise UntrustedError(
            f"{run} was trained with '{_words(name)}', and the code or a constant that it reads is "
            "different now, or Python's version is. If the model is still the same network, pass "
            "trust_code=True.",
            "kind",
        )


def _words(name: str) -> str:
    return name.removeprefix(PREFIX).rsplit("_", 2)[0]
