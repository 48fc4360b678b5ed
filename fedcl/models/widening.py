"""Networks that gain inputs and outputs with later tasks. The weights of those begin at 0."""

import torch
from torch import Tensor, nn


def padded(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The tensor at the start of each axis of a larger `shape`, with zeros after it."""
    whole = tensor.new_zeros(shape)
    whole[tuple(map(slice, tensor.shape))] = tensor
    return whole


def start_from(module: nn.Module, narrower: nn.Module) -> None:
    """Give a network the weights of one with fewer inputs or outputs, if it is otherwise alike."""
    had = dict(narrower.named_parameters()) | dict(narrower.named_buffers())
    has = dict(module.named_parameters()) | dict(module.named_buffers())
    if had.keys() != has.keys() or not all(_fits(had[name], has[name]) for name in had):
        return
    with torch.no_grad():
        for name, tensor in has.items():
            tensor.copy_(padded(had[name], tensor.shape))


def _fits(part: Tensor, whole: Tensor) -> bool:
    return part.ndim == whole.ndim and all(map(int.__le__, part.shape, whole.shape))
