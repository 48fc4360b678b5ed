"""Takes the modules beside a scenario file to nodes that do not have them."""

import ast
import json
import sys
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path

from fedcl.core.errors import InputError
from fedcl.scenario import Scenario, portable
from fedcl.scenario.own_code import names_in_memory


def check_importable(scenario: Scenario) -> None:
    """Raise InputError if the scenario names something that a worker could not import."""
    if names_in_memory(scenario) or "<locals>" in json.dumps(portable(scenario)):
        raise InputError(
            "a Ray worker cannot import a class that is defined in the running script or inside a "
            "function, nor data or a model that is given as an object. Move it to the top level of "
            "a module and name it as module:name, or use the local runtime."
        )


def gather(base: Path | None) -> dict[str, str]:
    """The sources of the modules in `base` that were imported or may still be, by their paths."""
    if base is None:
        return {}
    sources: dict[str, str] = {}
    waiting = list(_imported_files(base))
    while waiting:
        file = waiting.pop()
        name = file.relative_to(base).as_posix()
        if name not in sources:
            source = file.read_bytes()
            sources[name] = source.decode("latin-1")
            waiting += _files_named_in(source, file, base)
    return sources


def _imported_files(base: Path) -> Iterator[Path]:
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in ("fedcl", "__main__"):
            continue
        path = Path(file)
        if path.suffix == ".py" and path.is_relative_to(base) and path.is_file():
            inside = path.relative_to(base)
            # A virtual environment may well lie beside the scenario.
            if not {"site-packages", "dist-packages"} & set(inside.parts) and not _is_python(name):
                yield path


def _files_named_in(source: bytes, file: Path, base: Path) -> Iterator[Path]:
    """The files that a source imports anywhere, as in a function that has not run yet.

    A name is looked up in each folder from the file's up to `base`, which covers relative imports.
    """
    folders = [folder for folder in file.parents if folder.is_relative_to(base)]
    for module, folder in product(_modules_named_in(source), folders):
        parts = [part for part in module.split(".") if part.isidentifier()]
        if parts[:1] == ["fedcl"]:
            continue
        for length in range(1, len(parts) + 1):
            place = folder.joinpath(*parts[:length])
            yield from filter(Path.is_file, (place.with_suffix(".py"), place / "__init__.py"))


def _modules_named_in(source: bytes) -> set[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # The worker reports it, if it ever imports this file.
        return set()
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                names |= {alias.name for alias in aliases}
            case ast.ImportFrom(module=module, names=aliases):
                names |= {f"{module or ''}.{alias.name}" for alias in aliases}
            case ast.Call(
                func=ast.Name(id="import_module") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                names.add(name)
    return names


def _is_python(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def exists_in(base: Path, sources: Mapping[str, str]) -> bool:
    """Whether the folder `base` holds exactly these sources already."""
    files = {base / name: text.encode("latin-1") for name, text in sources.items()}
    return all(file.is_file() and file.read_bytes() == content for file, content in files.items())


def write(base: Path, sources: Mapping[str, str]) -> None:
    """Write the sources that `gather` collected into the folder `base`."""
    for name, text in sources.items():
        (base / name).parent.mkdir(parents=True, exist_ok=True)
        (base / name).write_bytes(text.encode("latin-1"))
