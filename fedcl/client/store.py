"""Where clients' states wait between rounds: on the device, then in RAM, then on disk."""

import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedcl.client.messages import Job
from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.errors import RunError
from fedcl.core.tensors import map_tensors, nbytes

_NEW = ClientState()
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class MemoryLimits:
    """The bytes of state that each place takes before its least recent clients move on."""

    device: int
    host: int


class ClientStore:
    """Holds every simulated client's state. A client takes no room until an update of its own is
    accepted.

    A state that is spilled to disk is a file that never changes, so a checkpoint only links to it.
    """

    def __init__(self, device: torch.device, room: MemoryLimits, folder: Path) -> None:
        self.device = device
        self.folder = folder
        self._room = (room.device if device != _HOST else 0, room.host)
        self._tiers: tuple[dict[int, tuple[ClientState, int]], ...] = ({}, {})
        self._used = [0, 0]
        self.largest = 0
        """The bytes of the largest state that it has been given."""
        self._bare: dict[int, ClientState] = {}
        self._spilled: set[int] = set()
        self._pending: dict[int, ClientState] = {}

    def get(self, client: int) -> ClientState:
        """The client's accepted state, on the device."""
        on_device, on_host = self._tiers
        if client in on_device:
            return on_device[client][0]
        if client in on_host:
            return _moved(on_host[client][0], self.device)
        if client not in self._spilled:
            return self._bare.get(client, _NEW)
        try:
            state: ClientState = archive.read(self._file(client), STORED, self.device)
        except archive.DamagedError as error:
            raise RunError(f"{self._file(client)} is damaged: {error}") from error
        return state

    def clients(self) -> list[int]:
        """The clients that have an accepted state, in order."""
        return sorted({*self._tiers[0], *self._tiers[1], *self._bare, *self._spilled})

    def propose(self, job: Job, state: ClientState) -> None:
        """Hold the state that a job led to, until the job is settled."""
        self._pending[job.serial] = state

    def settle(self, job: Job, accepted: bool) -> None:
        """Make the job's proposed state the client's own, or drop it."""
        state = self._pending.pop(job.serial, None)
        if accepted and state is not None:
            self.put(job.client, state)

    def put(self, client: int, state: ClientState) -> None:
        """Replace the client's accepted state."""
        self._forget(client)
        size = nbytes(state)
        self.largest = max(self.largest, size)
        if not size:
            self._bare[client] = state
            return
        self._enter(0 if self._room[0] else 1, client, state, size)

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        """A tree, and the files that go with it."""
        accepted = self._bare | {
            client: state for tier in self._tiers for client, (state, _) in tier.items()
        }
        spilled = sorted(self._spilled)
        tree = {"accepted": accepted, "pending": self._pending, "spilled": spilled}
        return tree, {self._file(client).name: self._file(client) for client in spilled}

    def restore(self, tree: Mapping[str, Any], files: Path) -> None:
        """Take in a `snapshot`, whose files are in the folder `files`."""
        self.close()  # what a killed run left
        for client, state in tree["accepted"].items():
            self.put(client, _moved(state, self.device))
        self._pending = {job: _moved(state, self.device) for job, state in tree["pending"].items()}
        for client in tree["spilled"]:
            with self._writing(client) as path:
                link(files / path.name, path)
            self._spilled.add(client)

    def close(self) -> None:
        """Delete the spilled states."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def _enter(self, tier: int, client: int, state: ClientState, size: int) -> None:
        self._tiers[tier][client] = state, size
        self._used[tier] += size
        while self._used[tier] > self._room[tier]:
            oldest = next(iter(self._tiers[tier]))
            state, size = self._tiers[tier].pop(oldest)
            self._used[tier] -= size
            if tier == 0:
                self._enter(1, oldest, _moved(state, _HOST), size)
            else:
                self._spill(oldest, state)

    def _spill(self, client: int, state: ClientState) -> None:
        with self._writing(client) as path:
            archive.write(state, path, durable=False, types=STORED)
        self._spilled.add(client)

    @contextmanager
    def _writing(self, client: int) -> Iterator[Path]:
        path = self._file(client)
        try:
            self.folder.mkdir(exist_ok=True)
            path.unlink(missing_ok=True)  # a checkpoint may share the old file
            yield path
        except (OSError, TypeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise RunError(f"cannot write {path}: {reason}") from error

    def _forget(self, client: int) -> None:
        self._bare.pop(client, None)
        self._spilled.discard(client)
        for tier, states in enumerate(self._tiers):
            self._used[tier] -= states.pop(client, (None, 0))[1]

    def _file(self, client: int) -> Path:
        return self.folder / f"client-{client}.safetensors"


def _moved(state: ClientState, device: torch.device) -> ClientState:
    if device == _HOST and not torch.cuda.is_initialized():
        return state
    return map_tensors(lambda tensor: tensor.to(device), state)


def link(source: Path, target: Path) -> None:
    """A second name for a file, or a copy where the file system has no links."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
