"""How wide a cohort is, and how many run side by side. Both follow from a rule, not from timing."""

import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import accumulate
from typing import TypeVar

import torch

from fedcl.core.gpu import gpu_bytes

T = TypeVar("T")
R = TypeVar("R")

CACHE_BYTES = 12 << 20
"""What one thread's cohort may occupy and still be stepped from the processor's cache."""
COSTLY_STEP_BYTES = 32 << 20
"""The same where a step runs much Python, whose cost outweighs some misses of the cache."""
HOOKED_STEP_BYTES = 64 << 20
"""The same where a step also calls methods' hooks."""
LIGHT_STEP_BYTES = 10 << 20
"""If a step of all clients touches less, it is mostly Python, which threads would only slow."""
POOLING_CLIENTS = 10
POOLING_BYTES = 512 << 20
"""Clients that mix the same rows read them once. That outweighs the cache, up to these limits."""
STEP_ROWS = 20
"""The fixed cost of a step on a CPU, in rows of a small network."""
WIDEST = {"cpu": 64, "cuda": 1024}


def cohort_width(client_bytes: int, device: torch.device, room: int = CACHE_BYTES) -> int:
    """The most clients to step together, given the bytes that one client's step touches, and the
    `room` that they have on a CPU."""
    if device.type == "cuda":
        room = gpu_bytes(device) // 8
    return max(1, min(room // client_bytes, WIDEST[device.type]))


def cohorts(
    items: Sequence[T], width: int, threads: int, work: Sequence[int] | None = None, lead: float = 0
) -> list[Sequence[T]]:
    """Runs of at most `width` neighbours, none with much more than one thread's share of the work.

    A run takes as many steps as its first and longest item, and each step has a fixed cost. That
    is counted as `lead` times that item's work.
    """
    if not items:
        return []
    work = work or [1] * len(items)
    count = threads * math.ceil(len(items) / (width * threads))
    runs: list[Sequence[T]] = []
    start = 0
    share = (sum(work) + lead * sum(work[:: math.ceil(len(work) / count)])) / threads
    while start < len(items):
        even = math.ceil((len(items) - start) / max(1, count - len(runs)))
        loads = [lead * work[start] + load for load in accumulate(work[start:][: min(width, even)])]
        length = max(
            1,
            sum(load - last / 2 <= share for load, last in zip(loads, work[start:], strict=False)),
        )
        runs.append(items[start : start + length])
        start += length
    return runs


def map_in_threads(work: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`work` on each item, in `threads` threads that each compute on one core.

    Small products divide badly among cores. Whole cohorts divide well, and one thread's Python
    runs while the others are inside torch.
    """
    if threads == 1 or len(items) == 1:
        return [work(item) for item in items]
    return list(_threads(threads).map(work, items))


@cache
def _threads(threads: int) -> ThreadPoolExecutor:
    before = torch.get_num_threads()
    started = threading.Barrier(threads)

    def confine(_: int) -> None:
        torch.get_num_threads()  # a later first use would undo the next line
        torch.set_num_threads(1)
        started.wait()

    pool = ThreadPoolExecutor(threads, thread_name_prefix="fedcl-cohort")
    list(pool.map(confine, range(threads)))
    torch.set_num_threads(before)  # what threads that start later will inherit
    return pool
