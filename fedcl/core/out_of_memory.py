"""Tells that memory has run out, and what the user can do about it.

It imports no torch, because the command line uses it before any command needs torch.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from fedcl.core.errors import RunError

_GPU_WORDS = re.compile(r"CUDA (error: )?out of memory|CU\w+_STATUS_ALLOC_FAILED")
_HOST_WORDS = re.compile(r"DefaultCPUAllocator|std::bad_alloc")
_GPU_CURE = (
    "the GPU has run out of memory. Stop other programs that use it, lower training.batch_size or "
    "clients.sampling.per_round, choose a smaller model, or use --device cpu."
)
_HOST_CURE = (
    "this machine has run out of memory. Stop other programs, or give fedcl fewer rows or a "
    "smaller model. In training, lower training.batch_size, clients.sampling.per_round or --jobs."
)


def memory_cure(error: BaseException) -> str | None:
    """What to tell the user if `error`, or one that caused it, says that memory has run out."""
    # Torch has a class only for its GPU allocator. The other failures are known by their words.
    words = str(error) if isinstance(error, RuntimeError) else ""
    if type(error).__name__ == "OutOfMemoryError" or _GPU_WORDS.search(words):
        return _GPU_CURE
    if isinstance(error, MemoryError) or _HOST_WORDS.search(words):
        return _HOST_CURE
    return memory_cure(error.__cause__) if error.__cause__ else None


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    """A context, or a decorator, that turns running out of memory into a RunError with the cure."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if cure := memory_cure(error):
            raise RunError(cure) from error
        raise
