"""The roles and first values of a model's tensors. It is all that a server needs to merge them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog
from fedcl.objectives.base import Objective


class TensorRoles:
    """The part of a `Layout` that needs no network. A subclass fills in the tensors."""

    runnable = False
    """Whether the network itself can be built and run here."""

    def __init__(
        self,
        objective: Objective,
        catalog: Catalog,
        seed: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.objective = objective.for_data(catalog)
        self.catalog = catalog
        self.seed = seed
        self.device = device
        self.dtype = dtype
        self.saved: tuple[str, ...] = ()
        """The names in a saved model: those of the `state_dict`, with extra state as tensors."""
        self.canonical: dict[str, str] = {}
        """For each name of a tensor, its first name. A tied tensor has several."""
        self.trainable: tuple[str, ...] = ()
        """Parameters that the optimiser steps."""
        self.buffers: tuple[str, ...] = ()
        """Statistics that training changes without a gradient."""
        self.fixed: frozenset[str] = frozenset()
        """Frozen parameters and constants. They are neither sent nor stored."""
        self.kernels: tuple[str, ...] = ()
        """The trained weights of the linear and convolution layers, without a classifier's head."""
        self.alive: Tensors = {}
        """For each masked kernel, the entries that any of the shared masks leaves alive."""
        self.added: tuple[str, ...] = ()
        """The tensors that methods have added. The module does not hold them."""
        self.settles: dict[str, int] = {}
        """For a tensor that stops changing, the position of the first task in which it is final."""
        self.starts: dict[str, int] = {}
        """For a tensor that waits for a later task, the position of that task."""
        self.positions = len(catalog.tasks)
        """The most tasks that a client goes through."""
        self._initial: Tensors = {}
        self._personal: dict[int, Tensors] = {}

    def include(self, added: Tensors, settles: Mapping[str, int | range]) -> None:
        """Take in a method's added and settled tensors, before anything is built on this."""
        for name, first in added.items():
            if name in self._initial or name in self.canonical:
                raise InputError(f"it adds a tensor '{name}', and that name is taken", "learner")
            if isinstance(first, nn.Buffer) or not first.is_floating_point():
                self.buffers += (name,)
            else:
                self.trainable += (name,)
            dtype = self.dtype if first.is_floating_point() else first.dtype
            self._initial[name] = first.detach().to(self.device, dtype)
        self.added += tuple(added)
        for name, span in settles.items():
            self.settles[name] = span if isinstance(span, int) else span.stop
            if isinstance(span, range) and span.start:
                self.starts[name] = span.start
        # A parameter that is final from the start is frozen, and so is held once for all clients.
        self.fixed |= {name for name in self.trainable if self.settles.get(name) == 0}
        self.trainable = tuple(name for name in self.trainable if name not in self.fixed)
        self._personal.clear()

    def outputs_of(self, tasks: Iterable[int]) -> Tensor:
        """Which of a classifier's outputs these tasks use, as a boolean mask."""
        used = torch.zeros(self.catalog.outputs, dtype=torch.bool)
        used[[output for task in tasks for output in self.catalog.tasks[task].outputs]] = True
        return used.to(self.device)

    def settled(self, position: int) -> frozenset[str]:
        """The tensors that are final in the task at `position`."""
        return frozenset(name for name, since in self.settles.items() if since <= position)

    def waiting(self, position: int) -> frozenset[str]:
        """The tensors that still have their first values in the task at `position`."""
        return frozenset(name for name, start in self.starts.items() if start > position)

    def resting(self, position: int) -> frozenset[str]:
        """The tensors that are neither trained nor uploaded in the task at `position`."""
        return self.settled(position) | self.waiting(position)

    def initial(self, client: int | None = None) -> Tensors:
        """The untrained weights. Like all weights they are shared, and never changed in place."""
        return self._initial

    def state_dict(self, weights: Tensors, client: int | None = None) -> Tensors:
        """`weights` completed to what the module's `load_state_dict` takes, and the `added`."""
        whole = self.initial(client) | weights
        return {name: whole[self.canonical.get(name, name)] for name in (*self.saved, *self.added)}

    @property
    def parameters(self) -> int:
        """How many values are trained."""
        return sum(self._initial[name].numel() for name in self.trainable)
