"""State is data: named tensors, sparse tensors, and trees of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
T = TypeVar("T")

_PLAIN = (int, float, str, type(None))


@dataclass(frozen=True, eq=False)
class Sparse:
    """Some places of a tensor of `shape`, and the values that go with them.

    `index` holds flat positions, int64 and ascending. `values` is flat. It usually has one value
    per position, but a strategy may send more, such as a whole row for each chosen unit.
    """

    shape: tuple[int, ...]
    index: Tensor
    values: Tensor

    @classmethod
    def of(cls, dense: Tensor, keep: Tensor) -> "Sparse":
        """The values of `dense` at which the boolean mask `keep` is true."""
        index = keep.flatten().nonzero().squeeze(1)
        return cls(tuple(dense.shape), index, dense.flatten()[index])

    def dense(self) -> Tensor:
        """The full tensor, with zeros at the places that are not held."""
        flat = self.values.new_zeros(math.prod(self.shape))
        return flat.index_copy_(0, self.index, self.values).view(self.shape)


def map_tensors(change: Callable[[Tensor], Tensor], tree: T) -> T:
    """The same tree of dicts, lists, tuples and dataclasses, with each tensor changed."""
    node: Any = tree
    if isinstance(node, _PLAIN):
        return tree
    if isinstance(node, dict):
        node = {key: map_tensors(change, value) for key, value in node.items()}
    elif isinstance(node, (list, tuple)):
        node = type(node)(map_tensors(change, value) for value in node)
    elif isinstance(node, Tensor):
        node = change(node)
    elif names := getattr(node, "__dataclass_fields__", None):
        node = type(node)(**{name: map_tensors(change, getattr(node, name)) for name in names})
    return node  # type: ignore[no-any-return]


def tensors_in(tree: Any) -> list[Tensor]:
    """Every tensor of a tree. This runs for each client in each round, so it is a flat loop."""
    found = []
    nodes = [tree]
    for node in nodes:
        if isinstance(node, _PLAIN):
            continue
        if isinstance(node, dict):
            nodes.extend(node.values())
        elif isinstance(node, (list, tuple)):
            nodes.extend(node)
        elif isinstance(node, Tensor):
            found.append(node)
        else:
            nodes.extend(getattr(node, name) for name in getattr(node, "__dataclass_fields__", ()))
    return found


def nest(prefix: str, tensors: Tensors) -> Tensors:
    """`tensors` under names that begin with `prefix/`, to share a dict with others."""
    return {f"{prefix}/{name}": value for name, value in tensors.items()}


def unnest(prefix: str, tensors: Tensors) -> Tensors:
    """The tensors that `nest` put under `prefix`, by their original names."""
    start = f"{prefix}/"
    return {n.removeprefix(start): value for n, value in tensors.items() if n.startswith(start)}


def nbytes(tree: Any) -> int:
    """The bytes that all the tensors of a tree take."""
    return sum(tensor.nbytes for tensor in tensors_in(tree))


def weighted_sum(tensors: list[Tensor], shares: list[float]) -> Tensor:
    """The sum of share x tensor, added in the order given so that a rerun has the same bits."""
    total = torch.mul(tensors[0], shares[0])
    for tensor, share in zip(tensors[1:], shares[1:], strict=True):
        total.add_(tensor, alpha=share)
    return total


def all_finite(trees: Sequence[Any]) -> list[bool]:
    """For each tree, whether it is free of NaN and inf. A GPU is waited for once in all."""
    sums = [[t.sum() for t in tensors_in(tree) if t.is_floating_point()] for tree in trees]
    flat = [total for tree_sums in sums for total in tree_sums]
    finite = iter(torch.stack(flat).isfinite().tolist() if flat else [])
    by_tree = [[next(finite) for _ in tree_sums] for tree_sums in sums]
    return [all(flags) for flags in by_tree]
