"""Finds a stored scenario's files again after the project's folder has been moved.

A run folder's `scenario.yaml` has absolute paths. Where one leads nowhere, its longest ending that
exists beside or above the run folder takes its place. A wrong guess does no harm: a resume compares
the data's hashes, and own code runs only if its content is on record.
"""

import glob
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

_WORDS = ("name", "description")


def relocated(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """The values of a scenario that is stored in `folder`, with each lost path looked for."""
    keys = {key: value for key, value in values.items() if key not in (*_WORDS, "base")}
    found: dict[str, Any] = dict(values) | _mended(keys, folder)
    if isinstance(base := values.get("base"), str) and _is_lost(base):
        modules = {text.partition(":")[0] for text in _texts(keys) if ":" in text}

        def has_own_code(place: Path) -> bool:
            stems = [m if m.endswith(".py") else m.replace(".", "/") for m in modules]
            return any(os.path.exists(f"{place}/{s}{end}") for s in stems for end in ("", ".py"))  # noqa: PTH110

        found["base"] = _search(base, folder, has_own_code, shortest=0)
    return found


def _mended(node: Any, folder: Path) -> Any:
    if isinstance(node, dict):
        return {key: _mended(value, folder) for key, value in node.items()}
    if isinstance(node, list):
        return [_mended(value, folder) for value in node]
    if isinstance(node, str) and _is_lost(node):
        return _search(node, folder, _exists, shortest=1)
    return node


def _search(lost: str, folder: Path, fits: Callable[[Path], bool], shortest: int) -> str:
    parts = Path(lost).parts[1:]
    for start in range(len(parts) + 1 - shortest):
        for anchor in (folder, *folder.parents):
            if fits(place := anchor.joinpath(*parts[start:])):
                return str(place)
    return lost


def _is_lost(text: str) -> bool:
    return "\0" not in text and Path(text).is_absolute() and not _exists(Path(text))


def _exists(path: Path) -> bool:
    """A path may also be a pattern of files, or end in `module:name`."""
    module = path.name.partition(":")[0]
    names = (
        (path, path.parent / module, path.parent / f"{module}.py") if ":" in path.name else (path,)
    )
    return any(map(os.path.lexists, names)) or any(glob.iglob(str(path)))  # noqa: PTH207


def _texts(node: Any) -> Iterator[str]:
    if isinstance(node, dict | list):
        for value in node.values() if isinstance(node, dict) else node:
            yield from _texts(value)
    elif isinstance(node, str):
        yield node
