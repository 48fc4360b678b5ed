"""The format number of each kind of folder, and the JSON file that states it."""

import json
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError

FORMAT = 1
"""The format of a run folder, stated in `summary.json` and in each checkpoint."""
COMPARISON_FORMAT = 1
SEARCH_FORMAT = 1
SITE_FORMAT = 1
"""The format of a site's state folder, stated in `site.json`. It covers `states/` too."""


def read_versioned(file: Path, newest: int) -> dict[str, Any]:
    """Read the JSON file that states its folder's `format`. A format after `newest` is refused."""
    found = read_json(file)
    if not isinstance(found.get("format"), int):
        raise InputError(f"{file} is not one of fedcl's: it names no format")
    if found["format"] > newest:
        raise InputError(
            f"{file.parent} has format {found['format']}, and this fedcl reads up to {newest}. "
            "Upgrade fedcl to read it."
        )
    return found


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
