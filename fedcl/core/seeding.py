"""For code that draws from torch's global generator: a layer's first weights, a user's model."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_TURN = threading.RLock()


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """The generator starts from `key`, and is put back afterwards. Threads take turns."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with _TURN, torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(key)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(key)
        yield
