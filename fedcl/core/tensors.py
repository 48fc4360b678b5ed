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
        return self.write_to(self.values.new_zeros(math.prod(self.shape))).view(self.shape)

    def write_to(self, flat: Tensor) -> Tensor:
        """Put the values at their places in a flat tensor, and return that."""
        # `scatter_` is four times as fast as `index_copy_`, but would let surplus values pass.
        return flat.scatter_(0, self.index, self.values.view(self.index.shape))


class TaskRecord(dict[str, Any]):
    """What a method keeps of the finished task at `position`. It never changes, and it is all of
    the method's state that `task_weights` reads for that task.

    So it is compacted and measured once, and a round does not take longer for each task before it.
    It is stored as a plain dict, and `map_tensors` makes it one.
    """

    def __init__(self, position: int, content: dict[str, Any]) -> None:
        super().__init__(map_tensors(compact, content))
        self.position = position
        self.nbytes = nbytes(content)
        self.measured: Any = None
        """What the resource meter has found out about the task's model."""


def compact(tensor: Tensor) -> Tensor:
    """The tensor with no storage but its own. A slice of a cohort's stack would keep that alive."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


def map_tensors(
    change: Callable[[Tensor], Tensor], tree: T, keep: Callable[[TaskRecord], bool] | None = None
) -> T:
    """The same tree of dicts, lists, tuples and dataclasses, with each tensor changed.

    The records that `keep` holds true for stay as they are.
    """
    node: Any = tree
    if isinstance(node, _PLAIN):
        return tree
    if isinstance(node, dict):
        if keep and isinstance(node, TaskRecord) and keep(node):
            return tree
        node = {key: map_tensors(change, value, keep) for key, value in node.items()}
    elif isinstance(node, (list, tuple)):
        node = type(node)(map_tensors(change, value, keep) for value in node)
    elif isinstance(node, Tensor):
        node = change(node)
    elif names := getattr(node, "__dataclass_fields__", None):
        fields = {name: map_tensors(change, getattr(node, name), keep) for name in names}
        node = type(node)(**fields)
    return node  # type: ignore[no-any-return]


def tensors_in(tree: Any, records: list[TaskRecord] | None = None) -> list[Tensor]:
    """Every tensor of a tree. This runs for each client in each round, so it is a flat loop.

    Given a list of `records`, it adds each `TaskRecord` to that, and leaves out its tensors.
    """
    found = []
    nodes = [tree]
    for node in nodes:
        if isinstance(node, _PLAIN):
            continue
        if records is not None and isinstance(node, TaskRecord):
            records.append(node)
        elif isinstance(node, dict):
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
    records: list[TaskRecord] = []
    loose = sum(tensor.nbytes for tensor in tensors_in(tree, records))
    return loose + sum(record.nbytes for record in records)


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
