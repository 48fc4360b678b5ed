"""A model's version, such as `v60-3fa9c1d2`: its rounds of training, and a hash of its weights."""

import hashlib
from collections.abc import Iterable

import torch

from fedcl.core.tensors import Tensors

KEY = "version"
"""The key of a model file's metadata."""


def version_of(rounds: int, models: Iterable[Tensors]) -> str:
    """The version of one model, or of a client's models for all its tasks."""
    digest = hashlib.sha256()
    for model in models:
        for name, tensor in sorted(model.items()):
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            if tensor.numel():
                values = tensor.detach().cpu().contiguous().reshape(-1)
                digest.update(values.view(torch.uint8).numpy().data)
    return f"v{rounds}-{digest.hexdigest()[:8]}"
