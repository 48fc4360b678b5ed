"""The format of all that fedcl stores, and the JSON and YAML files that state it."""

import io
import json
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from fedcl.core.errors import InputError

FORMAT = 2
"""The format of every kind of folder. `fedcl.migrations` reads the earlier ones."""


def check_format(stated: int, path: Path) -> None:
    """Raise InputError if a file or folder states a format that only a later fedcl can read."""
    if stated > FORMAT:
        raise InputError(
            f"{path} has format {stated}, and this fedcl reads up to {FORMAT}. "
            "Upgrade fedcl to read it."
        )


def read_versioned(file: Path) -> dict[str, Any]:
    """Read the JSON file that states its folder's `format`. A later format is refused."""
    found = read_json(file)
    if not isinstance(found.get("format"), int):
        raise InputError(f"{file} is not one of fedcl's: it names no format")
    check_format(found["format"], file.parent)
    return found


def yaml_text(values: dict[str, Any]) -> str:
    """Plain values as YAML, with the keys in their order and one to a line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 1 << 20
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()


def read_json(file: Path) -> dict[str, Any]:
    """The JSON object in a file. Raises InputError if it is unreadable or holds anything else."""
    try:
        found = json.loads(file.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"{file} is damaged: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{file} is damaged: it holds no JSON object")
    return found
