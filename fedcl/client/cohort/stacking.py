"""Moving between one tree per client and one tree with a leading client axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.func import vmap

from fedcl.core.tensors import Tensors, map_tensors


def stack(each: Sequence[Tensors]) -> Tensors:
    """For reading. A tensor that all clients share is not copied."""
    return {name: _stack([own[name] for own in each]) for name in each[0]}


def _stack(tensors: list[Tensor]) -> Tensor:
    first = tensors[0]
    if all(tensor is first for tensor in tensors):
        return first.expand(len(tensors), *first.shape)
    return torch.stack(tensors)


def unstack(stacked: Tensors, width: int) -> list[Tensors]:
    columns = [tensor.unbind() for tensor in stacked.values()]
    rows = zip(*columns, strict=True) if columns else [()] * width
    return [dict(zip(stacked, row, strict=True)) for row in rows]


def shapes(tensors: Tensors) -> tuple[tuple[str, torch.Size], ...]:
    """Equal for clients whose tensors can be stacked."""
    return tuple((name, tensor.shape) for name, tensor in tensors.items())


def for_each_client(hook: Callable[..., Any], width: int, *stacked: Any) -> Any:
    """Run code that was written for one client on stacked arguments."""
    if width > 1:
        return vmap(hook)(*stacked)
    result = hook(*map_tensors(lambda tensor: tensor.squeeze(0), stacked))
    return map_tensors(lambda tensor: tensor.unsqueeze(0), result)
