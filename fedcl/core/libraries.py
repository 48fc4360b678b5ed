"""Finds one file of an installed library, for which it would take too long to import the whole."""

from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from fedcl.core.errors import RunError


def installed_file(package: str, name: str) -> Path:
    """The file `name` in the folder of a top-level `package`, which is not imported."""
    spec = find_spec(package)
    folders = spec.submodule_search_locations if spec else None
    for folder in folders or ():
        if (path := Path(folder, name)).is_file():
            return path
    raise RunError(f"the package {package} is not installed, or lacks its file {name}")


def lone_module(name: str) -> ModuleType:
    """The module of this dotted name, loaded without the packages around it."""
    package, *inside = name.split(".")
    path = installed_file(package, "/".join(inside) + ".py")
    module = ModuleType(name)
    SourceFileLoader(name, str(path)).exec_module(module)
    return module
