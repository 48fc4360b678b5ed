"""The device on which encoders run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_chosen: ContextVar[torch.device | None] = ContextVar("encoding device", default=None)


@contextmanager
def encoding_on(device: torch.device) -> Iterator[None]:
    """Data that is loaded in this block is encoded on `device`, even if that happens later."""
    token = _chosen.set(device)
    try:
        yield
    finally:
        _chosen.reset(token)


def encoding_device() -> torch.device:
    """The device of the surrounding `encoding_on`. Without one it is a GPU, if there is any."""
    return _chosen.get() or torch.device("cuda" if torch.cuda.is_available() else "cpu")
