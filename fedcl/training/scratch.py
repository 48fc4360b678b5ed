"""Memory for a step's large temporary tensors, which the next step uses again.

The C library hands large freed blocks back to the system, so each step would page them in anew.
That can take longer than its arithmetic. A GPU's allocator keeps freed memory by itself.
"""

import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

SMALLEST_BYTES = 128 << 10
"""The C library keeps smaller blocks."""


class _Kept(threading.local):
    by_magnitude: dict[int, list[torch.UntypedStorage]] | None = None


_kept = _Kept()


@contextmanager
def reusing_scratch() -> Iterator[None]:
    """A context in which this thread keeps the memory that `scratch` has handed out."""
    _kept.by_magnitude = defaultdict(list)
    try:
        yield
    finally:
        _kept.by_magnitude = None


def scratch(like: Tensor, *shape: int) -> Tensor:
    """As `like.new_empty(shape)`, or without a shape as `torch.empty_like(like)`."""
    if not shape and not like.is_contiguous():
        return torch.empty_like(like)
    shape = shape or like.shape
    size = math.prod(shape) * like.itemsize
    if _kept.by_magnitude is None or size < SMALLEST_BYTES or not like.is_cpu:
        return like.new_empty(shape)
    storages = _kept.by_magnitude[size.bit_length()]
    for storage in storages:
        is_free = torch._C._storage_Use_Count(storage._cdata) == 1  # No tensor is left on it.
        if is_free and storage.nbytes() >= size:
            return like.new_empty(0).set_(storage, 0, shape, stride=())
    new = like.new_empty(shape)
    storages.append(new.untyped_storage())
    return new
