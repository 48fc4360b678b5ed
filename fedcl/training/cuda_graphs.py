"""Training steps replayed as CUDA graphs, which costs the host one call instead of dozens."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from fedcl.core.gpu import gpu_bytes
from fedcl.core.out_of_memory import memory_cure
from fedcl.core.tensors import map_tensors, tensors_in
from fedcl.training.batches import Batch

Action = Callable[[], None]

WORTH_RECORDING = 8
"""Recording costs several steps, so it is done when this many more have the same shapes."""


class GraphedStep:
    """Takes a cohort's steps. Of a run of steps with the same shapes the first is taken as usual,
    and the rest are one recording, played on inputs that are copied into fixed tensors.

    A new run begins when a client drops off or a batch is short, and a cohort lasts one round, so
    ragged clients and new tasks need nothing special.
    """

    def __init__(
        self, step: Callable[[Batch], None], record: Callable[[Action], Action | None]
    ) -> None:
        self.step = step
        self.record = record
        self._fixed: Batch | None = None
        self._play: Action | None = None

    def __call__(self, batch: Batch) -> None:
        if self._play is not None and self._fixed is not None:
            for fixed, new in zip(tensors_in(self._fixed), tensors_in(batch), strict=True):
                fixed.copy_(new)
            self._play()
        else:
            self.step(batch)
            if batch.alike >= WORTH_RECORDING and self._fixed is None:
                self._fixed = fixed_batch = map_tensors(torch.clone, batch)
                self._play = self.record(lambda: self.step(fixed_batch))
        if batch.alike == 0:
            self._fixed = self._play = None


def record_graph(action: Action) -> Action | None:
    """None if it cannot be recorded, as when a user's hook reads a value on the host. Recording
    runs no kernel, so a failure leaves the cohort as it was."""
    # Each recording has memory of its own. Torch keeps that of past ones until it is told to let
    # go, which is slow, and cannot let go while it records.
    card = torch.device("cuda", torch.cuda.current_device())
    if torch.cuda.memory_reserved(card) > gpu_bytes(card) // 2:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    try:
        graph.capture_begin()
        try:
            with _never_waiting():
                action()
        finally:
            graph.capture_end()
    except Exception as error:  # In a user's code, torch's refusal has become an InputError.
        if memory_cure(error):
            raise
        return None
    return graph.replay


@contextmanager
def _never_waiting() -> Iterator[None]:
    """Torch refuses to wait for the device before CUDA is asked. A refusal by CUDA spoils the
    recording, which can leave torch's allocator and generator unusable."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(usual)


@contextmanager
def recordable(device: torch.device) -> Iterator[None]:
    """Work on a stream other than the default one, which CUDA cannot record."""
    usual = torch.cuda.current_stream(device)
    side = _side_stream(device)
    side.wait_stream(usual)
    try:
        with torch.cuda.stream(side):
            yield
    finally:
        usual.wait_stream(side)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
