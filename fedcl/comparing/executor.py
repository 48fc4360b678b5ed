"""Where a comparison's runs happen: in this process, or in workers on this machine."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from multiprocessing.connection import wait

import torch

from fedcl.comparing.worker import RunRequest, perform, serve
from fedcl.core.machine import usable_cpus

OnDone = Callable[[RunRequest, str | None], None]
"""Is told of each request as it ends, with what went wrong or None."""
RunExecutor = Callable[[Sequence[RunRequest], OnDone], None]

GRACE_S = 30
"""How long interrupted workers have to save their runs."""
MOST_WORKERS_ON_WINDOWS = 31
"""Windows waits for at most 63 objects at once, and each worker has a pipe and a process."""


def run_locally(requests: Sequence[RunRequest], done: OnDone, jobs: int | None = None) -> None:
    """A `RunExecutor` that performs up to `jobs` runs at once, by default one for each CPU."""
    cpus = usable_cpus()
    threads = torch.get_num_threads()
    jobs = min(jobs or cpus, cpus)
    if sys.platform == "win32":
        jobs = min(jobs, MOST_WORKERS_ON_WINDOWS)
    # A last run still gets a worker: it may be the one whose process died the time before.
    if jobs > 1 and requests:
        workers = min(jobs, len(requests))
        _in_workers(requests, done, workers, min(threads, cpus // workers))
        return
    torch.set_num_threads(min(threads, cpus))
    try:
        for request in requests:
            with _heeding_stop():
                done(request, perform(request))
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _heeding_stop() -> Iterator[None]:
    """Raise `KeyboardInterrupt` after the block if a stop signal arrived during it.

    A run that gets Ctrl-C in its last round just finishes, and the next must not start.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    heard, teller = socket.socketpair()
    with heard, teller:
        heard.settimeout(0)  # Neither end may block.
        teller.settimeout(0)
        # Python writes each signal's number here, whichever handler the run has installed.
        before = signal.set_wakeup_fd(teller.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
        with suppress(BlockingIOError):
            if {signal.SIGINT, signal.SIGTERM} & set(heard.recv(1 << 16)):
                raise KeyboardInterrupt


class _Worker:
    """A process with its own pipe. In a shared pool, one process's death would fail every run."""

    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("spawn")  # A fork inherits torch's locks and CUDA.
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, threads), daemon=True)
        self.process.start()
        theirs.close()

    def send(self, request: RunRequest) -> None:
        with suppress(OSError):  # `answer` reports the death.
            self.pipe.send_bytes(json.dumps(asdict(request)).encode())

    def answer(self) -> str | None:
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                error: str | None = json.loads(self.pipe.recv_bytes())
                return error
        self.process.join()
        code = self.process.exitcode or 0
        if code >= 0:
            return f"its process died with exit status {code}"
        killed = sys.platform != "win32" and -code == signal.SIGKILL
        hint = ". If memory ran out, lower --jobs." if killed else ""
        return f"its process died of signal {-code}{hint}"


def _in_workers(requests: Sequence[RunRequest], done: OnDone, count: int, threads: int) -> None:
    waiting = deque(requests)
    workers: list[_Worker] = []
    busy: dict[_Worker, RunRequest] = {}
    try:
        while waiting or busy:
            while waiting and len(busy) < count:
                workers = [w for w in workers if w in busy or w.process.is_alive()]
                if len(workers) == len(busy):
                    workers.append(_Worker(threads))
                worker = next(w for w in workers if w not in busy)
                busy[worker] = waiting.popleft()
                worker.send(busy[worker])
            ready = wait([*(w.pipe for w in busy), *(w.process.sentinel for w in busy)])
            for worker in [w for w in busy if w.pipe in ready or w.process.sentinel in ready]:
                done(busy.pop(worker), worker.answer())
    finally:
        _dismiss(workers, list(busy))


def _dismiss(workers: Sequence[_Worker], busy: Sequence[_Worker]) -> None:
    """Let the busy workers save their runs, unless Ctrl-C comes again. Then end all workers."""
    try:
        for worker in workers:
            worker.pipe.close()
            pid = worker.process.pid
            # On Windows the console has told them itself, and `os.kill` would end them at once.
            if sys.platform != "win32" and worker in busy and pid and worker.process.is_alive():
                os.kill(pid, signal.SIGINT)
        deadline = time.monotonic() + GRACE_S
        for worker in workers:
            worker.process.join(max(0, deadline - time.monotonic()))
    finally:
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.process.join()
