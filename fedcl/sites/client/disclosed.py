"""The file in a site's state folder that holds what the site has disclosed of its rows."""

from pathlib import Path

from pydantic import ValidationError

from fedcl.core.disk import replace_bytes
from fedcl.core.errors import InputError, RunError
from fedcl.data.own.disclosures import Disclosures
from fedcl.migrations.disclosures import from_audit_log
from fedcl.results.site import AUDIT

DISCLOSED = "disclosed.json"


def read_disclosures(folder: Path) -> Disclosures:
    """What the site has disclosed. Without the file, it goes by its audit log."""
    path = folder / DISCLOSED
    try:
        if path.exists():
            return Disclosures.model_validate_json(path.read_bytes())
        return from_audit_log(folder / AUDIT)
    except ValidationError:
        raise InputError(
            f"{path} is damaged. Restore it from a backup, or delete it, and the site will go by "
            f"its {AUDIT}."
        ) from None
    except OSError as error:
        raise RunError(f"cannot read {error.filename}: {error.strerror}") from error


def write_disclosures(folder: Path, told: Disclosures) -> None:
    """Replace the file durably. Only its owner can read it."""
    path = folder / DISCLOSED
    try:
        replace_bytes(path, told.model_dump_json().encode(), 0o600)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error
