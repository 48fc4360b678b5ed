"""Refusing a network, or a round of its copies, that cannot fit in memory.

The estimates are lower bounds, so that nothing that could have run is refused.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from typing import Any

import torch
from pydantic import ByteSize
from torch import nn
from torch.overrides import TorchFunctionMode

from fedcl.core.errors import InputError
from fedcl.core.gpu import gpu_bytes
from fedcl.core.machine import memory_bytes

_SMALL = 256 << 20
_COPIES = 3
"""The untrained weights, the server's, and those of one client."""
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)


class _TooLarge(BaseException):
    """Not an `Exception`, so that it passes through the handlers of a user's code."""


class _AllocationCounter(TorchFunctionMode):
    """Counts the bytes of new tensors, and stops before the one that would pass `_SMALL`."""

    nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            width = (kwargs.get("dtype") or torch.get_default_dtype()).itemsize
            self.nbytes += math.prod(map(int, kwargs.get("size", shape))) * width
            if self.nbytes > _SMALL:
                raise _TooLarge
        return func(*args, **kwargs)


def build_if_it_fits(build: Callable[[], nn.Module], trained: bool = True) -> nn.Module:
    """A small network is built once. A large one is first measured without its values.

    `trained` says that no part is frozen afterwards. What is frozen is never copied.
    """
    start = torch.get_rng_state()
    tally = _AllocationCounter()
    with suppress(_TooLarge), tally:
        return build()

    size = tally.nbytes
    copied = 0
    with suppress(Exception), torch.device("meta"):  # Own code may need values to build at all.
        on_meta = build()
        size = sum(tensor.nbytes for tensor in chain(on_meta.parameters(), on_meta.buffers()))
        copied = sum(p.nbytes for p in on_meta.parameters() if p.requires_grad and trained)
    needed = size + (_COPIES - 1) * copied
    room = memory_bytes()
    if needed > room:
        raise InputError(
            f"its weights take {_amount(size)} or more, and training it at least "
            f"{_amount(needed)}. This machine has {_amount(room)}.",
            "model",
        )
    torch.set_rng_state(start)
    return build()


def check_round_fits(update_bytes: int, updates: int, device: torch.device) -> None:
    """The server holds a round's `updates`, decoded, until it merges them."""
    needed = (updates + _COPIES - 1) * update_bytes
    if device.type == "cuda":
        room = gpu_bytes(device)
        offered = f"This GPU has {_amount(room)} free."
    else:
        room = memory_bytes()
        offered = f"This machine has {_amount(room)}."
    if needed > room:
        raise InputError(
            f"a round holds {updates:,} updates of {_amount(update_bytes)} and needs at least "
            f"{_amount(needed)}. {offered} Sample fewer clients "
            "(clients.sampling.per_round), or use a smaller or partly frozen model.",
            "clients.sampling",
        )


def _amount(nbytes: int) -> str:
    return ByteSize(nbytes).human_readable(decimal=True, separator=" ")
