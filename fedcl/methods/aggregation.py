"""Checking and averaging the uploads of networks that grew differently."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.methods.growth import Bounds, corner, overlay
from fedcl.methods.server import Server, Update, average
from fedcl.network import Part


def out_of_bounds(part: Part, bounds: Bounds, dtype: torch.dtype) -> str | None:
    """What is wrong with the weights of a network that grows, if anything."""
    if not part:
        return "it has no weights"
    for name, given in part.items():
        if name not in bounds:
            return f"the tensor '{name}' is unknown"
        shape, most = tuple(given.shape), bounds[name]
        fits = len(shape) == len(most) and all(0 < a <= b for a, b in zip(shape, most, strict=True))
        if not isinstance(given, Tensor) or not fits:
            return f"'{name}' has the shape {shape}, not a dense one within {most}"
        if given.dtype != dtype:
            return f"'{name}' is {given.dtype}, not {dtype}"
    return None


def average_common(server: Server, updates: Sequence[Update], weights: Sequence[float]) -> Tensors:
    """As `average`, with each entry averaged over the updates that have it.

    An entry that none of them has keeps the server's value, or is 0.
    """
    models, shapes = [update.weights for update in updates], _shapes(server.weights)
    if all(_shapes(model) == shapes for model in models):
        return average(server, updates, weights)
    return {
        name: _merge(
            server.weights.get(name),
            [
                (model[name], weight, update.freshness)
                for model, weight, update in zip(models, weights, updates, strict=True)
                if name in model
            ],
        )
        for name in dict.fromkeys(name for model in models for name in model)
    }


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _merge(held: Tensor | None, sent: list[tuple[Tensor, float, float]]) -> Tensor:
    """`sent` has each update's tensor, weight and freshness."""
    tensors = [tensor for tensor, _, _ in sent] + ([] if held is None else [held])
    shape = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors), strict=True)]
    mean, total = tensors[0].new_zeros(shape), tensors[0].new_zeros(shape)
    mean = mean if held is None else overlay(mean, held.clone())
    for tensor, weight, freshness in sent:
        if freshness < 1 and held is not None:  # what a stale update loses stays with the server
            tensor = overlay(tensor, held).lerp(tensor, freshness)
        own = corner(tensor.shape)
        total[own] += weight
        mean[own] = mean[own].lerp(tensor, weight / total[own])
    return mean
