"""Takes the modules beside a scenario file to nodes that do not have them."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from fedcl.core.errors import InputError
from fedcl.scenario import Scenario, portable


def check_importable(scenario: Scenario) -> None:
    """Raise InputError if the scenario names a class that a worker could not import."""
    text = json.dumps(portable(scenario))
    if '"__main__:' in text or "<locals>" in text:
        raise InputError(
            "a Ray worker cannot import a class that is defined in the running script or inside a "
            "function. Move it to the top level of a module."
        )


def gather(base: Path | None) -> dict[str, str]:
    """The sources of the modules that were imported from `base`, by their paths in it."""
    if base is None:
        return {}
    sources = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or name.partition(".")[0] in ("fedcl", "__main__"):
            continue
        path = Path(file)
        if path.suffix == ".py" and path.is_relative_to(base) and path.is_file():
            inside = path.relative_to(base)
            # A virtual environment may well lie beside the scenario.
            if not {"site-packages", "dist-packages"} & set(inside.parts) and not _is_python(name):
                sources[inside.as_posix()] = path.read_bytes().decode("latin-1")
    return sources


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
