"""The files of a pretrained model, in a folder or on the Hugging Face hub."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedcl.core.errors import InputError
from fedcl.core.hub import file_digest, find_hub_file, hub_file

KEY = "data.encoder"
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. `name` is an absolute folder, or `owner/name[@revision]` on the hub."""

    name: str
    key: str = KEY
    """The scenario key that names it."""

    @classmethod
    def beside(cls, weights: Path | str, key: str) -> "Checkpoint | None":
        """The files that came with weights. One under a name of the user's own stands alone."""
        if isinstance(weights, str):
            return cls(weights, key)
        return cls(str(weights.parent), key) if weights.name == WEIGHTS else None

    @property
    def folder(self) -> Path:
        """Where the files lie on this machine, as far as they have been downloaded."""
        return self.file(WEIGHTS).parent

    def find(self, name: str) -> Path | None:
        """One of the files, which is downloaded if need be. None if the model has no such file."""
        if not Path(self.name).is_absolute():
            return find_hub_file(self.name, name, self.key)
        path = Path(self.name, name)
        return path if path.is_file() else None

    def file(self, name: str) -> Path:
        """A file that the model must have."""
        if not Path(self.name).is_absolute():
            return hub_file(self.name, name, self.key)
        if (path := self.find(name)) is None:
            raise self.unusable(f"the folder has no {name}")
        return path

    def settings(self, name: str) -> Any:
        """The content of one of the JSON files."""
        try:
            return json.loads(self.file(name).read_bytes())
        except (OSError, ValueError) as error:
            raise self.unusable(f"its {name} cannot be read ({error})") from None

    def digest(self) -> str:
        """A hash of the weights, so that the same encoder counts as the same wherever it lies."""
        return file_digest(self.file(WEIGHTS))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """A block in which a library loads these files. Its errors become an `InputError`."""
        try:
            import transformers

            verbosity = transformers.logging.get_verbosity()
            # It warns of heads that an encoder leaves out.
            transformers.logging.set_verbosity(logging.ERROR)
            transformers.logging.disable_progress_bar()
            try:
                with torch.random.fork_rng([]):
                    yield
            finally:
                transformers.logging.set_verbosity(verbosity)
        except ModuleNotFoundError as error:
            cause = f"it needs {error.name}: pip install 'fedcl[encoders]'"
            raise InputError(cause, self.key) from None
        except Exception as error:  # The libraries raise errors of many kinds.
            raise self.unusable(str(error)[:300]) from None

    def model(self, device: torch.device, loader: str = "AutoModel") -> Any:
        """The network of `transformers`, which would fill in missing tensors at random."""
        folder = self.folder
        with self.loading():
            import transformers

            model, found = getattr(transformers, loader).from_pretrained(
                folder, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
        if missing := sorted(name for name in found["missing_keys"] if "pooler" not in name):
            raise self.unusable(f"its {WEIGHTS} has no tensor '{missing[0]}'")
        return model.eval().float().to(device)

    def unusable(self, cause: str) -> InputError:
        """The error for files that are no model of the kind that the data needs."""
        return InputError(f"cannot load '{self.name}': {cause}", self.key)
