"""The file in a site's state folder that holds what the site has disclosed of its rows."""

import json
import os
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from fedcl.core import archive
from fedcl.core.disk import flush_to_disk
from fedcl.core.errors import InputError, RunError
from fedcl.data.own import sites
from fedcl.data.own.disclosures import Disclosures
from fedcl.sites.client.door import AUDIT

DISCLOSED = "disclosed.json"


def read_disclosures(folder: Path) -> Disclosures:
    """What the site has disclosed. A folder from before this file existed has its audit log."""
    path = folder / DISCLOSED
    try:
        if path.exists():
            return Disclosures.model_validate_json(path.read_bytes())
        return _from_audit_log(folder / AUDIT)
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
    draft = folder / f".{DISCLOSED}.partial"
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(told.model_dump_json().encode())
            file.flush()
            flush_to_disk(file.fileno())
        draft.replace(path)
        archive.sync_folder(folder)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def _from_audit_log(path: Path) -> Disclosures:
    told = Disclosures()
    if not path.exists():
        return told
    with path.open("rb") as lines:
        for line in lines:
            with suppress(json.JSONDecodeError):  # A line that a crash cut off was never sent.
                entry = json.loads(line)
                if entry["kind"] == "data_summary" and entry["header"]["summary"]:
                    sites.adopt(entry["header"]["summary"], told)
                elif entry["kind"] == "site_catalog":
                    sites.settle(entry["header"]["catalog"]["record"].get("agreement"), told)
    return told
