"""The user's own Python files that decide a run's result."""

import ast
import hashlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedcl.core.importing import _INSTALLED, _file_of
from fedcl.scenario import Scenario


def own_files(scenario: Scenario) -> list[Path]:
    """The files that the scenario names as `module:name`, and those beside them that they import.

    Imports are read from the source, so one inside a function counts too.
    """
    values = scenario.model_dump(mode="json", exclude={"name", "description"})
    waiting = [
        place
        for text in _texts(values)
        if (place := _locate(text, scenario.base or Path())) is not None
    ]
    found: set[Path] = set()
    while waiting:
        file, root = waiting.pop()
        if file not in found:
            found.add(file)
            waiting += [(imported, root) for imported in _imported_files(file, root)]
    return sorted(found)


def code_digests(scenario: Scenario) -> list[str]:
    """A hash of each of `own_files`, which is the same on every machine."""
    sources = (file.read_bytes().replace(b"\r\n", b"\n") for file in own_files(scenario))
    return [hashlib.sha256(source).hexdigest() for source in sources]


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
    if os.path.isfile(file := _file_of(reference, base)):  # noqa: PTH113 (any text may come here)
        return file, file.parent
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    if file.suffix != ".py" or not file.is_file() or set(file.parts).intersection(_INSTALLED):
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
