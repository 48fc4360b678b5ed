"""Upgrades a folder that the caller has locked, before anything else is written to it.

Privacy ledgers, audit logs and `unmasked.jsonl` are the same in every format, and are not touched.
"""

import json
import stat
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from fedcl.core import archive
from fedcl.core.disk import replace_bytes
from fedcl.core.errors import RunError
from fedcl.core.formats import FORMAT, read_json, read_versioned, yaml_text
from fedcl.migrations import records
from fedcl.migrations.archives import read_archive, read_yaml, todays_checkpoint
from fedcl.migrations.scenarios import is_written_out, todays_scenario

_METHOD_TABLES = ("attention", "components", "environments", "growth", "routing")
"""Format 1 had no list of the tables that a run's methods wrote. They were among these."""
_CPU = torch.device("cpu")


def upgrade_run(run: Path, types: Collection[type]) -> None:
    """Bring a run folder to today's format. `types` are the classes that a checkpoint may hold."""
    head = run / "summary.json"
    if head.is_file() and read_versioned(head)["format"] == FORMAT:
        return
    with _upgrading(run):
        for file in sorted(run.glob("checkpoint/[0-9]*/*.safetensors")):
            _upgrade_archive(file, types, run)
        _upgrade_inputs(run)
        if head.is_file():
            _list_method_tables(run)
            _replace_json(head, records.read_summary(head))


def upgrade_site(folder: Path, types: Collection[type]) -> None:
    """Bring a site's state folder to today's format. `types` are the classes of its states."""
    head = folder / "site.json"
    if not head.is_file() or read_versioned(head)["format"] == FORMAT:
        return
    with _upgrading(folder):
        for file in sorted(folder.glob("states/*.safetensors")):
            _upgrade_archive(file, types, folder)
        _upgrade_inputs(folder)
        _replace_json(head, records.read_owner(head))


@contextmanager
def _upgrading(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"cannot upgrade {folder} to format {FORMAT}: {error.strerror or error}. Nothing is "
            "lost, and the next start goes on with it."
        ) from error


def _upgrade_archive(file: Path, types: Collection[type], folder: Path) -> None:
    try:
        tree = read_archive(file, types, _CPU)
    except archive.DamagedError as error:
        # A file that could not be read may be whole, so it must not be left behind.
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        return  # Whoever needs it reports the damage.
    if isinstance(tree, dict) and "checkpoint" in tree:
        if tree["format"] >= FORMAT:
            return
        tree = todays_checkpoint(tree, folder)
    _replace(file, archive.to_bytes(tree, types))


def _upgrade_inputs(folder: Path) -> None:
    file = folder / "scenario.yaml"
    values = read_yaml(file)
    if is_written_out(values) and values.get("format") != FORMAT:
        _replace(file, yaml_text({"format": FORMAT, **todays_scenario(values, file)}).encode())
    file = folder / "data.json"
    if file.is_file() and (record := records.read_data_record(file)) != read_json(file):
        _replace_json(file, record)


def _list_method_tables(run: Path) -> None:
    files = [f"{table}.csv" for table in _METHOD_TABLES if (run / f"{table}.csv").is_file()]
    if files and not (run / "tables.json").exists():
        _replace_json(run / "tables.json", {"files": files})


def _replace_json(file: Path, values: dict[str, Any]) -> None:
    _replace(file, (json.dumps(values, indent=2) + "\n").encode())


def _replace(file: Path, data: bytes) -> None:
    """A site's files are its owner's alone, and stay so."""
    mode = stat.S_IMODE(file.stat().st_mode) if file.exists() else 0o666
    replace_bytes(file, data, mode)
