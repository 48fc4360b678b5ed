"""What this process may use of its machine."""

import os
from contextlib import suppress
from pathlib import Path

_ASSUMED = 8 << 30


def memory_bytes() -> int:
    """Physical memory, or a container's limit if that is lower."""
    limits = []
    with suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits, default=_ASSUMED)
