"""Checkpoints: `checkpoint/<number>/`, whole or absent. The two newest are kept."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from fedcl.client.messages import Job, Reply
from fedcl.client.state import STORED
from fedcl.client.store import link
from fedcl.core import archive
from fedcl.core.disk import sync_folder
from fedcl.core.errors import InputError, RunError
from fedcl.core.formats import FORMAT, check_format
from fedcl.data import Catalog, Roster, Task
from fedcl.migrations.archives import read_archive, todays_checkpoint
from fedcl.migrations.folders import upgrade_run
from fedcl.server.jobs import PendingJob
from fedcl.server.state import ClientTable, CoordinatorState

KEPT = 2
STATE = "state.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """All that a run needs to go on after a round, and to check that its inputs are unchanged."""

    scenario: dict[str, Any]
    """Without local paths."""
    catalog: Catalog
    roster: Roster
    ends: Any
    """Where each client's tasks end, by its clock."""
    trace: str | None
    """The digest of the availability trace."""
    finished: bool
    state: CoordinatorState
    clients: Any = field(metadata={archive.ON_HOST: True})
    """The runtime's snapshot. All clients' states together may not fit on a GPU."""
    marks: dict[str, int]
    """The lengths of the tables."""
    wall_s: float
    notes: list[str]
    facts: dict[str, Any]
    """How it ran. The same device, threads and cohort give the same bits."""


TYPES = (
    Checkpoint,
    Catalog,
    Task,
    Roster,
    CoordinatorState,
    ClientTable,
    PendingJob,
    Job,
    Reply,
    *STORED,
)


def upgrade(run: Path) -> None:
    """Bring a run folder and its checkpoints to today's format, before it is written to."""
    upgrade_run(run, TYPES)


def save(run: Path, checkpoint: Checkpoint, files: Mapping[str, Path]) -> None:
    """Write a new checkpoint with these `files` beside it, and delete all but the newest few."""
    root = run / "checkpoint"
    draft = root / "partial"
    older = _saved(run)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        tree = {"format": FORMAT, "checkpoint": checkpoint, "files": sorted(files)}
        archive.write(tree, draft / STATE, types=TYPES)
        for name, source in files.items():
            link(source, draft / name)
            with (draft / name).open("ab") as file:
                os.fsync(file.fileno())
        sync_folder(draft)
        draft.rename(root / f"{int(older[0].name) + 1 if older else 0:06}")
        sync_folder(root)  # or a power cut could keep the deletion and lose the renaming
        for folder in older[KEPT - 1 :]:
            # Renamed first, so that a kill cannot leave half a checkpoint under a number.
            shutil.rmtree(folder.rename(draft), ignore_errors=True)
    except (OSError, TypeError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        kept = f"{older[0]} is still whole" if older else "There is no earlier one"
        reason = getattr(error, "strerror", None) or error
        raise RunError(f"cannot write a checkpoint to {root}: {reason}. {kept}.") from error


def load(
    run: Path, device: torch.device, note: Callable[[str], None]
) -> tuple[Checkpoint, Path] | None:
    """The newest checkpoint that is whole, and its folder. None if none was ever written."""
    damaged = []
    for folder in _saved(run):
        try:
            checkpoint = _read(folder, device)
        except archive.DamagedError as error:
            damaged.append(f"The checkpoint {folder} is damaged: {error}.")
            continue
        for reason in damaged:
            note(f"{reason} Going on from round {checkpoint.state.round} instead.")
        return checkpoint, folder
    if damaged:
        raise InputError(
            f"{' '.join(damaged)} To start the run again, remove {run / 'checkpoint'}."
        )
    return None


def set_aside_newer(folder: Path) -> None:
    """They are damaged. Left in place, they would count among those that are kept."""
    for bad in _saved(folder.parent.parent):
        if int(bad.name) > int(folder.name):
            shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
            try:
                bad.rename(bad.with_suffix(".damaged"))
            except OSError as error:
                raise RunError(f"cannot move {bad} aside: {error.strerror}") from error


def _read(folder: Path, device: torch.device) -> Checkpoint:
    saved = read_archive(folder / STATE, TYPES, device)
    if not (isinstance(saved, dict) and saved.keys() >= {"format", "checkpoint", "files"}):
        raise archive.DamagedError(f"{STATE} holds something else")
    check_format(saved["format"], folder)
    for name in saved["files"]:
        try:
            read_archive(folder / name, TYPES, torch.device("cpu"))
        except archive.DamagedError as error:
            raise archive.DamagedError(f"{name}: {error}") from error
    checkpoint: Checkpoint = todays_checkpoint(saved, folder.parent.parent)["checkpoint"]
    return checkpoint


def _saved(run: Path) -> list[Path]:
    """Newest first."""
    numbered = (path for path in (run / "checkpoint").glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: -int(path.name))
