"""This process's share of its machine: how much memory and how many CPUs it may use."""

import ctypes
import gc
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

_FAST_BINS = 1
_TRIM_THRESHOLD = -1
_MMAP_MAX = -4
_ARENA_MAX = -8
_claimed = threading.Event()


def memory_bytes() -> int:
    """Physical memory, or a container's limit if that is lower."""
    limits: list[int] = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits)


def peak_memory_bytes() -> int:
    """The most memory that this process has held so far."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def claim_process() -> None:
    """Say that this process is fedcl's own, and not a user's program that imports fedcl."""
    _claimed.set()


@contextmanager
def importing_for_good() -> Iterator[None]:
    """Around the imports of a claimed process: keep the garbage collector away from them.

    It would search the objects of torch and Flower again and again, and never find any to free.
    """
    if not _claimed.is_set():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def prepare_for_training() -> None:
    """Tune the allocator of a claimed process, once its data and its model are loaded.

    Tuning it at the start of the process instead slows a small transformer's rounds by a sixth.
    """
    if _claimed.is_set():
        reuse_freed_memory()


@cache
def reuse_freed_memory() -> None:
    """Make glibc keep freed memory in the process. With another C library this does nothing.

    By default glibc unmaps every large tensor that is freed, so each training step would fault its
    temporaries in again page by page. That can take longer than the arithmetic.

    The setting is the whole process's and cannot be undone, so a user's program never gets it.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_MAX, 0)
    mallopt(_FAST_BINS, 0)  # small leftovers would keep freed tensors from joining up
    mallopt(_TRIM_THRESHOLD, 1 << 30)
    mallopt(_ARENA_MAX, 1)  # the arenas of other threads are unmapped whatever the threshold


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs this process may use, given its affinity mask and its cgroup quotas."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([allowed or 1, *_quotas(root)]))


def _quotas(root: Path) -> Iterator[int]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # Version 2 has one tree, whose line names no controller.
        tree = ""
        files = ["cpu.max"]
        if controllers:
            tree = "cpu"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        group = Path(name.lstrip("/"))
        for level in (group, *group.parents):
            folder = root / "sys/fs/cgroup" / tree / level
            with suppress(OSError, ValueError):  # No such file, or a quota of "max".
                quota, period = map(int, " ".join((folder / f).read_text() for f in files).split())
                if quota > 0:
                    yield quota // period
