"""Uploads that hold sums over a client's rows, class by class. Absent classes are left out."""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.network import Payload, dense

CLASS_SUMS = "class_sums"
OUTPUTS = "outputs"
ROWS = "rows"


def by_class(values: Tensor, y: Tensor, outputs: int) -> Tensor:
    """The sum of `values` over the rows of each class."""
    return torch.nn.functional.one_hot(y, outputs).to(values.dtype).T @ values


def held_classes(sums: Tensors, y: Tensor) -> Tensors:
    """`sums` for the classes in `y` alone, with each one's output and its number of rows."""
    outputs, rows = y.unique(return_counts=True)
    held = {name: values[outputs] for name, values in sums.items()}
    return {OUTPUTS: outputs, ROWS: rows, **held}


def all_classes(payload: Payload, outputs: int) -> Tensors:
    """An upload's rows and sums in float64, with zeros for the classes that it lacks."""
    part = dict(dense(payload, CLASS_SUMS))
    held = part.pop(OUTPUTS)
    return {
        name: sums.new_zeros(outputs, *sums.shape[1:]).index_copy(0, held, sums).double()
        for name, sums in part.items()
    }


def class_sums_fault(
    payload: Payload, outputs: int, widths: Mapping[str, int], dtype: torch.dtype
) -> str | None:
    """What is wrong with an upload that should have sums of these `widths`, if anything."""
    part = dense(payload, CLASS_SUMS)
    count = part[OUTPUTS].numel() if OUTPUTS in part else 0
    wanted: dict[str, object] = {name: ((count, width), dtype) for name, width in widths.items()}
    wanted |= dict.fromkeys((OUTPUTS, ROWS), ((count,), torch.int64))
    if {name: (tuple(sums.shape), sums.dtype) for name, sums in part.items()} != wanted:
        return f"its '{CLASS_SUMS}' are not of the model's features"
    held = part[OUTPUTS].tolist()
    if not count or len(set(held) & set(range(outputs))) < count or part[ROWS].min() < 1:
        return f"its '{CLASS_SUMS}' name a class twice, an unknown class, or one without rows"
    return None


def added(earlier: Tensors, new: Tensors) -> Tensors:
    """The sum of both in float64. `new` may have further classes, from an extended run."""
    total = {name: sums.to(torch.float64, copy=True) for name, sums in new.items()}
    for name, sums in earlier.items():
        total[name][: len(sums)] += sums
    return total
