"""This process's share of a GPU, and what keeps the GPU usable."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedcl.core.tensors import map_tensors, tensors_in

_INDEXING = frozenset(
    {
        "__getitem__",
        "__setitem__",
        "embedding",
        "embedding_bag",
        "gather",
        "index_add",
        "index_add_",
        "index_select",
        "one_hot",
        "scatter",
        "scatter_",
        "scatter_add",
        "scatter_add_",
        "take",
        "take_along_dim",
    }
)


def gpu_bytes(device: torch.device) -> int:
    """The memory that this process holds on the card or can still get there."""
    free, total = torch.cuda.mem_get_info(device)
    share = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(share, free + torch.cuda.memory_reserved(device))


def moved_if_it_fits(rows: Tensor, device: torch.device) -> Tensor:
    """`rows` on the device, unless they would take more than half of a GPU's free memory."""
    if device.type == "cuda" and rows.nbytes > gpu_bytes(device) // 2:
        return rows
    return rows.to(device)


@contextmanager
def repeatable_kernels(tf32: bool) -> Iterator[None]:
    """A context in which a GPU gives the same bits each time, and uses TF32 only if asked."""
    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    operations: list[Any] = [matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    with ExitStack() as stack:
        for operation in operations:
            stack.callback(setattr, operation, "fp32_precision", operation.fp32_precision)
        # A model's own code may read the older switches, and torch raises if they disagree with
        # the newer ones. They disagree already if the user has set the newer ones.
        for backend in (matmul, cudnn):
            with suppress(RuntimeError):
                stack.enter_context(_switched(backend, "allow_tf32", value=tf32))
        for operation in operations:
            operation.fp32_precision = "tf32" if tf32 else "ieee"
        stack.enter_context(_switched(cudnn, "deterministic", value=True))
        # Fused attention sums its gradients in any order, and has no backward pass under vmap.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def without_cudnn() -> AbstractContextManager[None]:
    """A context with cuDNN off. Unlike `cudnn.flags`, it reads and resets no other switch."""
    return _switched(torch.backends.cudnn, "enabled", value=False)


@contextmanager
def _switched(backend: object, switch: str, value: bool) -> Iterator[None]:
    before = getattr(backend, switch)
    setattr(backend, switch, value)
    try:
        yield
    finally:
        setattr(backend, switch, before)


def checking_indices(device: torch.device) -> AbstractContextManager[object]:
    """A context in which an index that is out of range raises an error, as it does on a CPU.

    On a GPU such an index fails an assertion, after which the process cannot use the card again.
    The check is slow, so it is for trial passes, whose inputs may be made up.
    """
    return _IndexingOnTheHostFirst() if device.type == "cuda" else nullcontext()


class _IndexingOnTheHostFirst(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _INDEXING:
            given = (list(args), kwargs)
            if any(not tensor.is_floating_point() for tensor in tensors_in(given)):
                host_args, host_kwargs = map_tensors(_host_copy, given)
                func(*host_args, **host_kwargs)
        return func(*args, **kwargs)


def _host_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)
