"""Checkpoints: `checkpoint/<number>/`, whole or absent. The two newest are kept."""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedcl.client import participant
from fedcl.client.messages import Job, Reply
from fedcl.client.store import link
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.data import Catalog, Roster, Task
from fedcl.results import FORMAT
from fedcl.server.flight import Flight
from fedcl.server.standing import Register, Standing

KEPT = 2
STATE = "state.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    scenario: dict[str, Any]
    """Without local paths."""
    catalog: Catalog
    roster: Roster
    ends: Any
    """Where each client's tasks end, by its clock."""
    finished: bool
    standing: Standing
    clients: Any
    """The runtime's snapshot."""
    marks: dict[str, int]
    """The lengths of the tables."""
    wall_s: float
    notes: list[str]
    facts: dict[str, Any]
    """How it ran. The same device, threads and cohort give the same bits."""


TYPES = (Checkpoint, Catalog, Task, Roster, Standing, Register, Flight, Job, Reply)


def save(run: Path, checkpoint: Checkpoint, files: Mapping[str, Path]) -> None:
    root = run / "checkpoint"
    draft, older = root / "partial", _saved(run)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        archive.write({"format": FORMAT, "checkpoint": checkpoint}, draft / STATE)
        for name, source in files.items():
            link(source, draft / name)
            with (draft / name).open("ab") as file:
                os.fsync(file.fileno())
        draft.rename(root / f"{int(older[0].name) + 1 if older else 0:06}")
    except (OSError, TypeError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        kept = f"{older[0]} is still whole" if older else "There is no earlier one"
        raise RunError(f"cannot write a checkpoint to {root}: {error}. {kept}.") from error
    for folder in older[KEPT - 1 :]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a number.
        shutil.rmtree(folder.rename(draft), ignore_errors=True)


def load(
    run: Path, device: torch.device, note: Callable[[str], None]
) -> tuple[Checkpoint, Path] | None:
    """The newest checkpoint that is whole, and its folder. None if none was ever written."""
    damaged: dict[Path, str] = {}
    types = (*TYPES, *participant.STORED)
    for folder in _saved(run):
        try:
            saved = archive.read(folder / STATE, types, device)
            for file in sorted(set(folder.glob("*.safetensors")) - {folder / STATE}):
                archive.read(file, types, torch.device("cpu"))
        except archive.DamagedError as error:
            damaged[folder] = f"The checkpoint {folder} is damaged: {error}."
            continue
        if saved["format"] > FORMAT:
            raise InputError(f"{folder} was written by a newer fedcl, in format {saved['format']}")
        for bad, reason in damaged.items():
            note(f"{reason} Going on from round {saved['checkpoint'].standing.round} instead.")
            shutil.rmtree(bad.with_suffix(".damaged"), ignore_errors=True)
            bad.rename(bad.with_suffix(".damaged"))
        return saved["checkpoint"], folder
    if damaged:
        raise InputError(
            f"{' '.join(damaged.values())} To start the run again, remove {run / 'checkpoint'}."
        )
    return None


def _saved(run: Path) -> list[Path]:
    """Newest first."""
    numbered = (path for path in (run / "checkpoint").glob("*") if path.name.isdecimal())
    return sorted(numbered, key=lambda path: -int(path.name))
