"""The run folder of a Flower app. Without `out=` it is a temporary one."""

import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors.torch import load_file

from fedcl.core.errors import InputError
from fedcl.core.formats import FORMAT, read_versioned
from fedcl.core.tensors import Tensors
from fedcl.results import RunFolder
from fedcl.server import checkpoint

APP = "flower-app.json"
INITIAL = "initial.safetensors"


class _Record(BaseModel):
    """What a Flower app's run needs beside its checkpoint."""

    format: int = FORMAT
    run: str
    plain_clients: tuple[int, ...] = ()
    last_round: int = 0
    """The round with which the latest call of `start` was to end."""


class AppFolder:
    """Opens the folder, and reads what an earlier server has left in it."""

    def __init__(
        self, out: Path | None, initial: Tensors, device: torch.device, note: Callable[[str], None]
    ) -> None:
        self.is_kept = out is not None
        if out is None:
            out = Path(tempfile.mkdtemp(prefix="fedcl-"))
            weakref.finalize(self, shutil.rmtree, out, ignore_errors=True)
        self.files = RunFolder(out)
        begun = (out / APP).is_file()
        with self.files.claim(resume=begun):
            self._record = _read(out / APP) if begun else _Record(run=secrets.token_hex(8))
            self.saved = checkpoint.load(out, device, note) if begun else None
            self.files.write_json(APP, self._record.model_dump())
            if self.saved is None and self.is_kept:
                self.files.write_tensors(INITIAL, initial)
        self.initial = initial
        """The weights that the run began with."""
        if self.saved:
            first = load_file(out / INITIAL)
            if _shapes(first) != _shapes(initial):
                raise InputError(f"{out} holds a run of another model. Choose another.", "out")
            self.initial = {name: first[name] for name in initial}

    @property
    def run(self) -> str:
        """The id by which nodes know the run."""
        return self._record.run

    @property
    def plain_clients(self) -> tuple[int, ...]:
        """The clients that were plain Flower clients."""
        return self._record.plain_clients

    @property
    def rounds_owed(self) -> int:
        """The rounds that a call of `start` had left when its server was stopped."""
        return max(0, self._record.last_round - self.saved[0].state.round) if self.saved else 0

    def remember(self, plain_clients: Sequence[int], last_round: int) -> None:
        """Write down what a later server must know to go on."""
        self._record = _Record(
            run=self.run, plain_clients=tuple(plain_clients), last_round=last_round
        )
        self.files.write_json(APP, self._record.model_dump())


def _read(file: Path) -> _Record:
    try:
        return _Record.model_validate(read_versioned(file))
    except ValidationError:
        raise InputError(f"{file} is damaged. Restore it from a backup.") from None


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
