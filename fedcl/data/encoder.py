"""A frozen, pretrained encoder that turns text into features, and the cache of those features."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, SerializationInfo, ValidationInfo, field_serializer, model_validator
from rich.console import Console
from rich.progress import track

from fedcl.core.errors import InputError
from fedcl.core.options import Options, base_folder
from fedcl.data.sources.store import data_folder

_KEY = "data.encoder"
_BLOCK, _BATCH = 1024, 64
"""How many texts share a file of the cache, and a pass through the model."""


class Encoder(Options):
    """A sentence encoder. A text's features are the mean of its tokens' outputs, at length 1."""

    weights: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A model's name on the Hugging Face hub, or a folder that holds one with safetensors weights.
    Choose a multilingual one for text that is not English."""
    max_tokens: Annotated[int, Field(ge=2)] = 256
    """Longer texts are cut off. Raise it for long texts, as far as the model allows."""

    @model_validator(mode="before")
    @classmethod
    def _find_folder(cls, given: Any, info: ValidationInfo) -> Any:
        given = {"weights": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(given.get("weights"), str):
            folder = base_folder(info.context) / os.path.expanduser(given["weights"])  # noqa: PTH111
            if os.path.isdir(folder):  # noqa: PTH112 (pathlib raises for an impossible name)
                return given | {"weights": str(folder.resolve())}
        return given

    @field_serializer("weights")
    def _write(self, weights: str, info: SerializationInfo) -> str:
        portable = (info.context or {}).get("portable")
        return "" if portable and Path(weights).is_absolute() else weights

    def encode(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """The features of each text. Blocks that any run has encoded are read from the cache."""
        folder, identity = data_folder("features"), [self._identity(), self.max_tokens]
        blocks = [list(texts[start : start + _BLOCK]) for start in range(0, len(texts), _BLOCK)]
        names = (hashlib.sha256(json.dumps([identity, block]).encode()) for block in blocks)
        files = [folder / f"{name.hexdigest()}.npy" for name in names]
        lacking = [(f, block) for f, block in zip(files, blocks, strict=True) if not f.is_file()]
        quiet, console = len(lacking) < 2, Console(stderr=True)
        for file, block in track(lacking, "Encoding text", console=console, disable=quiet):
            features = _load(self.weights, self.max_tokens)(block)
            folder.mkdir(parents=True, exist_ok=True)
            draft = file.with_suffix(f".{os.getpid()}.npy")
            np.save(draft, features)
            draft.replace(file)
        return np.concatenate([np.load(file) for file in files])

    def _identity(self) -> Any:
        """A folder's model may be replaced, and then the cached features are not its own."""
        if not Path(self.weights).is_absolute():
            return self.weights
        files = sorted(filter(Path.is_file, Path(self.weights).glob("*")))
        return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@cache
def _load(weights: str, max_tokens: int) -> Callable[[list[str]], NDArray[np.float32]]:
    try:
        from transformers import AutoModel, AutoTokenizer
    except ImportError:
        raise InputError("it needs transformers: pip install 'fedcl[encoders]'", _KEY) from None
    try:
        tokenizer = AutoTokenizer.from_pretrained(weights, trust_remote_code=False)
        with torch.random.fork_rng([]):
            model = AutoModel.from_pretrained(
                weights, trust_remote_code=False, use_safetensors=True
            )
    except Exception as error:  # The hub and transformers raise errors of many kinds.
        cause = f"cannot load '{weights}' as a text encoder: {str(error)[:300]}"
        raise InputError(cause, _KEY) from None
    longest = min(max_tokens, getattr(model.config, "max_position_embeddings", max_tokens))
    model = model.eval().float()

    @torch.inference_mode()
    def encode(texts: list[str]) -> NDArray[np.float32]:
        order, parts = np.argsort([len(text) for text in texts]), []  # So that little is padded.
        for start in range(0, len(texts), _BATCH):
            batch = [texts[at] for at in order[start : start + _BATCH]]
            tokens = tokenizer(
                batch, padding=True, truncation=True, max_length=longest, return_tensors="pt"
            )
            real = tokens["attention_mask"][..., None]
            total = (model(**tokens).last_hidden_state * real).sum(1)
            parts.append(torch.nn.functional.normalize(total, dim=1))
        return torch.cat(parts).numpy()[np.argsort(order)]

    return encode
