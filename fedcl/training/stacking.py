"""Moving between one tree per client and one tree with a leading client axis."""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby
from typing import TypeVar

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors, map_tensors, tensors_in

T = TypeVar("T")


def stack(each: Sequence[Tensors], frozen: Container[str] = ()) -> Tensors:
    """For reading. A tensor that all clients share is not copied.

    If such a tensor is `frozen`, its client axis has the length 1. A layer then takes all clients'
    rows in one product with it. Equal values count as shared, so that the path that a step takes
    does not depend on whether the tensors have been through a checkpoint.
    """
    return {name: _stack([tensors[name] for tensors in each], name in frozen) for name in each[0]}


def _stack(tensors: list[Tensor], frozen: bool) -> Tensor:
    first = tensors[0]
    if all(tensor is first or torch.equal(tensor, first) for tensor in tensors):
        return first.expand(1 if frozen else len(tensors), *first.shape)
    return torch.stack(tensors)


def stack_to_train(tensors: list[Tensor], channels_last: bool) -> Tensor:
    """A new stack. A convolution copies its kernels in each step unless their channels are last."""
    if not channels_last:
        return torch.stack(tensors)
    return (
        torch.stack([kernel.permute(0, 2, 3, 1) for kernel in tensors])
        .contiguous()
        .permute(0, 1, 4, 2, 3)
    )


def unstack(stacked: Tensors, width: int) -> list[Tensors]:
    """Each client's tensors, as views of the stacked ones."""
    columns = [tensor.unbind() for tensor in stacked.values()]
    rows = zip(*columns, strict=True) if columns else [()] * width
    return [dict(zip(stacked, row, strict=True)) for row in rows]


def shapes(tensors: Tensors) -> tuple[tuple[str, torch.Size], ...]:
    """Equal for clients whose tensors can be stacked."""
    return tuple((name, tensor.shape) for name, tensor in tensors.items())


def without_padding(counts: Sequence[int] | None, stacked: T) -> Iterator[tuple[int | None, T]]:
    """Neighbouring clients with equally many real rows: that number, and their part of a tree."""
    if counts is None:
        yield None, stacked
        return
    runs = [(count, len(list(run))) for count, run in groupby(counts)]
    widths = [width for _, width in runs]
    parts = {
        id(tensor): tensor.split(widths) if len(tensor) > 1 else [tensor] * len(runs)
        for tensor in tensors_in(stacked)
    }
    for place, (count, _) in enumerate(runs):
        yield count, map_tensors(lambda tensor: parts[id(tensor)][place], stacked)  # noqa: B023


def padded_to(rows: int, outputs: Tensor) -> Tensor:
    """Outputs by client and row, with zeros for the rows that were left out."""
    if outputs.shape[1] == rows:
        return outputs
    zeros = outputs.new_zeros(len(outputs), rows - outputs.shape[1], *outputs.shape[2:])
    return torch.cat([outputs, zeros], 1)
