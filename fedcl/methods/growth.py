"""What the rest of a run knows of learners whose tensors grow.

Units are only ever appended. So what two tensors of one name have in common is their leading
corner, and everything here is arithmetic on corners.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from fedcl.core.options import declared
from fedcl.core.tensors import Tensors
from fedcl.methods.client import Client
from fedcl.methods.layout import Layout
from fedcl.methods.method import Learner, Method
from fedcl.methods.strategy import BaseStrategy, Growth
from fedcl.network import Part

Bounds = Mapping[str, tuple[int, ...]]

_TIED_TO_SHAPES = (
    "private",
    "added_tensors",
    "penalty",
    "frozen",
    "effective",
    "after_step",
    "predict",
)


class Growing(Learner):
    """May make the model's tensors larger, and put further ones in its weights that travel too."""

    personal: ClassVar[bool] = True

    @abstractmethod
    def bounds(self, layout: Layout) -> Bounds:
        """Every tensor that may travel, with its largest shape. Other uploads are rejected."""

    def common(self, client: Client) -> Tensors:
        """The tensors, or leading corners of them, that can be averaged with other clients'."""
        return client.weights

    def refuses(self, other: Method) -> str | None:
        if isinstance(other, BaseStrategy):
            sends = other.uploads
            growth = growth_of(other)
            if sends and (growth is None or (growth == "whole" and self.needs_task_labels)):
                return "it cannot merge networks that grow so. Use 'fedavg', 'fedprox' or 'local'."
            return None
        if self.needs_task_labels:
            return "it keeps past tasks in its own way. Use it alone."
        shaped = isinstance(other, Growing) or any(map(other.overrides, _TIED_TO_SHAPES))
        if shaped or other.generative or (other.stores and not other.rehearses):
            return "that learner needs a network of fixed shapes. Use 'replay' beside it."
        return None


def growth_of(strategy: Method) -> Growth | None:
    """It is not inherited: a subclass that merges in its own way may assume equal shapes."""
    growth: Growth | None = declared(strategy, "growth")
    return growth


def corner(*shapes: Sequence[int]) -> tuple[slice, ...]:
    """The index of the entries that tensors of all these shapes have."""
    return tuple(slice(min(sizes)) for sizes in zip(*shapes, strict=True))


def overlay(below: Tensor, above: Tensor) -> Tensor:
    """A tensor of the shape of `below`, with the values of `above` wherever that has any."""
    if below.shape == above.shape:
        return above
    both = corner(below.shape, above.shape)
    laid = below.clone()
    laid[both] = above[both]
    return laid


def laid_over(present: Tensors, common: Tensors, download: Tensors) -> Tensors:
    """A download in the shapes of a client's `own` tensors. It reaches their `common` part only."""
    return {
        name: overlay(present[name], sent[corner(sent.shape, common[name].shape)])
        for name, sent in download.items()
        if name in common
    }


def caught_up(before: Tensors, grown: Tensors, common: Tensors, download: Tensors) -> Tensors:
    """What a client has just grown starts from the download, where others grew it earlier."""
    taken = {}
    for name, sent in download.items():
        if name in grown and name not in before:
            taken[name] = overlay(grown[name], sent)
        elif name in common and grown[name].shape != before[name].shape:
            old = grown[name][corner(grown[name].shape, before[name].shape)]
            taken[name] = overlay(overlay(grown[name], sent), old)
    return taken


def out_of_bounds(part: Part, bounds: Bounds, dtype: torch.dtype) -> str | None:
    """What is wrong with the weights of a network that grows, if anything."""
    if not part:
        return "it has no weights"
    for name, given in part.items():
        if name not in bounds:
            return f"the tensor '{name}' is unknown"
        shape = tuple(given.shape)
        most = bounds[name]
        fits = len(shape) == len(most) and all(
            0 < size <= limit for size, limit in zip(shape, most, strict=True)
        )
        if not isinstance(given, Tensor) or not fits:
            return f"'{name}' has the shape {shape}, not a dense one within {most}"
        if given.dtype != dtype:
            return f"'{name}' is {given.dtype}, not {dtype}"
    return None
