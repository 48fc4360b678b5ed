"""Runs code that was written for one client on a whole cohort, as `torch.func.vmap` does.

This calls the primitives under `vmap`, for two reasons. Its checks of the arguments take longer
than a small step. And a hook's passes through the model are faster outside the mapping, which
`vmap` gives no way to leave.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

from fedcl.core.tensors import map_tensors

T = TypeVar("T")


class OneClient:
    """A context in which the stacked tensors of `width` clients look like those of one."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._level: int | None = None
        self._origins: dict[int, tuple[Tensor, Tensor]] = {}
        """By its id, each view and what it is a view of. Holding the view keeps the id its own."""

    def __enter__(self) -> Self:
        if self._width > 1:
            _load_batching_rules()
            self._level = _functorch._vmap_increment_nesting(self._width, "error")
        return self

    def __exit__(self, *_: object) -> None:
        if self._level is not None:
            _functorch._vmap_decrement_nesting()

    @property
    def is_innermost(self) -> bool:
        """False while the mapped code runs a transform of its own, such as `torch.func.grad`."""
        return _functorch.maybe_current_level() == self._level

    def left(self) -> AbstractContextManager[object]:
        """A context for work on the stacked tensors, in the middle of the mapped code."""
        return temporarily_clear_interpreter_stack()

    def apply(self, function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
        """`function(tensor)` for a view, in one call on the stack. It must keep the first axis."""
        stacked = self.origin(tensor)
        with self.left():
            return self.view(function(stacked))

    def view(self, stacked: Tensor) -> Tensor:
        """One client's tensor. A client axis of the length 1 stands for all clients."""
        if self._level is None or stacked.shape[0] == 1:
            view = stacked.squeeze(0)
        else:
            view = _functorch._add_batch_dim(stacked, 0, self._level)
        self._origins[id(view)] = view, stacked
        return view

    def origin(self, tensor: Tensor) -> Tensor:
        """The very tensor that `view` was given, or else as `stacked`."""
        known = self._origins.get(id(tensor))
        return self.stacked(tensor) if known is None else known[1]

    def stacked(self, tensor: Tensor) -> Tensor:
        """All clients' values of a tensor that the mapped code has computed."""
        if self._level is None:
            return tensor.unsqueeze(0)
        return _functorch._remove_batch_dim(tensor, self._level, self._width, 0)


def for_each_client(hook: Callable[..., Any], width: int, *stacked: Any) -> Any:
    """The stacked results of `hook` on each client's part of the arguments."""
    with OneClient(width) as client:
        return map_tensors(client.stacked, hook(*map_tensors(client.view, stacked)))


@cache
def _load_batching_rules() -> None:
    """torch registers some of them when `vmap` is first called."""
    torch.func.vmap(torch.neg)(torch.zeros(1))
