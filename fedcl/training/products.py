"""Batched matrix products at the processor's full width.

torch's usual library, MKL, leaves AVX-512 unused on AMD's processors. There, large products go to
oneDNN, which torch also ships. The choice follows from the processor and the shapes, and never from
timing, so a rerun keeps its bits.
"""

from functools import cache

import torch
from torch import Tensor

from fedcl.training.scratch import scratch

SHORTEST_SIDE = 64
"""On thinner matrices a product waits for memory, and wider vectors gain nothing."""
FEWEST_MULTIPLICATIONS = 1 << 23
"""In a smaller product, oneDNN's longer call takes back what it gains."""


@cache
def mkl_is_narrow() -> bool:
    """Whether oneDNN uses wider vectors on this processor than MKL does."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and "AMD" in torch.cpu.get_capabilities().get("cpu_name", "")
    )


def suits_onednn(left: Tensor, right: Tensor) -> bool:
    """Whether `product` gives these two stacks of matrices to oneDNN."""
    if not mkl_is_narrow() or not left.is_cpu or not left.dtype == right.dtype == torch.float32:
        return False
    rows, inner, columns = *left.shape[1:], right.shape[2]
    is_thick = min(rows, inner, columns) >= SHORTEST_SIDE
    return is_thick and rows * inner * columns >= FEWEST_MULTIPLICATIONS


def product(left: Tensor, right: Tensor) -> Tensor:
    """`torch.bmm` into scratch memory, for use outside autograd."""
    out = scratch(left, *left.shape[:2], right.shape[2])
    if not suits_onednn(left, right):
        return torch.bmm(left, right, out=out)
    for rows, matrix, result in zip(left, right, out, strict=True):
        result.copy_(torch.ops.mkldnn._linear_pointwise(rows, matrix.T, None, "none", [], ""))
    return out
