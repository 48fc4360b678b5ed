"""The user's own code that decides a run's result, in files or in memory."""

import ast
import hashlib
import os
import secrets
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fedcl.core import in_memory
from fedcl.core.code_hash import INSTALLED, hash_code
from fedcl.core.importing import file_of, import_object
from fedcl.scenario.schema import Scenario


def own_files(scenario: Scenario) -> list[Path]:
    """The files that the scenario names as `module:name`, and those beside them that they import.

    Imports are read from the source, so one inside a function counts too.
    """
    return sorted(_roots(scenario))


def code_digests(scenario: Scenario) -> list[str]:
    """A hash of each of `own_files`, and of each function or class that is in memory alone.

    Code that reads something opaque gets a random one, so that it never passes for the same.
    """
    digests = [_digest(file) for file in own_files(scenario)]
    for name in names_in_memory(scenario):
        if not name.endswith(in_memory.DATA):  # A run's record of its data has that hash.
            digests.append(hash_code(import_object(name, Path())).whole or secrets.token_hex())
    return digests


def names_in_memory(scenario: Scenario) -> list[str]:
    """What the scenario names that no other process can find: objects that were given in Python,
    and what a notebook or the running script defines."""
    values = scenario.model_dump(mode="json", exclude={"name", "description"})
    names = {text.rpartition(os.sep)[2]: None for text in _texts(values)}
    return [name for name in names if name.startswith((in_memory.PREFIX, "__main__:"))]


def digests_by_file(scenario: Scenario) -> dict[str, str]:
    """The hashes that all parties must share, by each file's path from its import folder.

    Code that only reads the data is left out, since each site reads its file in its own way.
    """
    return {
        Path(os.path.relpath(file.resolve(), root.resolve())).as_posix(): _digest(file)
        for file, root in sorted(_roots(scenario, ignored={"data"}).items())
    }


def _digest(file: Path) -> str:
    """Line endings do not count, since git and editors change them."""
    return hashlib.sha256(file.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def _roots(scenario: Scenario, ignored: Collection[str] = ()) -> dict[Path, Path]:
    """Each own file, with the folder from which it imports. `ignored` names sections."""
    values = scenario.model_dump(mode="json", exclude={"name", "description", *ignored})
    waiting = [
        place
        for text in _texts(values)
        if (place := _locate(text, scenario.base or Path())) is not None
    ]
    roots: dict[Path, Path] = {}
    while waiting:
        file, root = waiting.pop()
        if file not in roots:
            roots[file] = root
            waiting += [(imported, root) for imported in _imported_files(file, root)]
    return roots


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, str):
        yield node
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _texts(child)


def _locate(reference: str, base: Path) -> tuple[Path, Path] | None:
    """The file of a `module:name`, and the folder from which it imports. None for any other text
    and for an installed package."""
    module, _, name = reference.rpartition(":")
    if not module or not name.isidentifier() or module.partition(".")[0] == "fedcl":
        return None
    if os.path.isfile(file := file_of(reference, base)):  # noqa: PTH113 (any text may come here)
        return file, file.parent
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if file.suffix != ".py" or not file.is_file() or set(file.parts).intersection(INSTALLED):
        return None
    return file, file.parents[module.count(".") + (file.stem == "__init__")]


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    for folder, dotted in _imports(file, root):
        if dotted.partition(".")[0] == "fedcl":
            continue
        for part in filter(None, dotted.split(".")):
            yield from filter(Path.is_file, (folder / f"{part}.py", folder / part / "__init__.py"))
            folder = folder / part


def _imports(file: Path, root: Path) -> Iterator[tuple[Path, str]]:
    """Each name that the file imports, with the folder in which that name starts."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A run that imports this file reports the mistake.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((root, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            folder = file.parent.joinpath(*[".."] * (node.level - 1)) if node.level else root
            for alias in node.names:
                yield folder.resolve(), f"{node.module or ''}.{alias.name}"
