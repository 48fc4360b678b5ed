"""Keeps freed memory in the process, where the C library would hand it back at once."""

import ctypes
import platform
from functools import cache

_FAST_BINS, _TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = 1, -1, -4, -8


@cache
def reuse_freed_memory() -> None:
    """glibc unmaps every large tensor that is freed, so each step would fault its temporaries in
    again page by page. That can take longer than the arithmetic. Elsewhere this does nothing."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_FAST_BINS, 0)  # small leftovers would keep freed tensors from joining up
    mallopt(_TRIM_THRESHOLD, 1 << 30)
    mallopt(_ARENA_MAX, 1)  # the arenas of other threads are unmapped whatever the threshold
