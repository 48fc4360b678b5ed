"""Seeds the global generators, for code that draws from them: torch's layers, a user's model."""

import random
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

_TURN = threading.RLock()


@contextmanager
def seeded(key: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the generators of torch, NumPy and Python with `key`, and restore them afterwards.

    The generators belong to the whole process, so only one thread at a time is inside this block.
    """
    gpus = _gpus(device)
    with _TURN, torch.random.fork_rng(devices=gpus):
        python = random.getstate()
        numpy = np.random.get_state()
        torch.default_generator.manual_seed(key)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(key)
        random.seed(key)
        np.random.seed(key % 2**32)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)


def random_state(device: torch.device | None = None) -> Hashable:
    """A value that changes whenever one of those generators is drawn from."""
    states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(device))
    _, bits, *place = np.random.get_state()
    return random.getstate(), bytes(bits), *place, *(s.numpy().tobytes() for s in states)  # type: ignore[arg-type]


def _gpus(device: torch.device | None) -> list[torch.device]:
    return [device] if device is not None and device.type == "cuda" else []
