"""What the clients of one process have in common: the data, the network and the settings."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedcl.data import Indices, Split, Streams
from fedcl.methods.layout import Layout
from fedcl.methods.settings import Training
from fedcl.training.net import CohortModel


@dataclass(frozen=True)
class Rows:
    """Rows of the data, each with the task in which it is seen."""

    index: Indices
    task: Indices

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, which: slice | Indices) -> "Rows":
        return Rows(self.index[which], self.task[which])

    def sample(self, limit: int | None, draw: np.random.Generator) -> "Rows":
        if limit is None or limit >= len(self):
            return self
        return self[draw.permutation(len(self))[:limit]]


class ClientContext:
    def __init__(
        self,
        streams: Streams,
        layout: Layout,
        training: Training,
        shared: tuple[str, ...],
        reference: bool = False,
    ) -> None:
        self.streams = streams.to(layout.device, layout.dtype)
        self.catalog, self.roster = streams.catalog, streams.roster
        self.layout, self.training, self.shared = layout, training, shared
        self.seed, self.objective = layout.seed, layout.model.objective
        self.net = CohortModel(layout, self._sample(), reference)
        self._closed: dict[frozenset[int], Tensor | None] = {}
        tasks = range(len(self.catalog.tasks))
        masked = self.catalog.setting == "task" and self.objective.supervised and len(tasks) > 1
        self._by_task = torch.stack([self._bias([task]) for task in tasks]) if masked else None

    def rows(self, client: int, positions: Iterable[int], split: Split) -> Rows:
        order = self.roster.orders[client]
        parts = [(self.streams.rows(client, p, split), order[p]) for p in positions]
        if len(parts) == 1:
            return Rows(parts[0][0], np.full(len(parts[0][0]), parts[0][1]))
        return Rows(
            np.concatenate([index for index, _ in parts]),
            np.concatenate([np.full(len(index), task) for index, task in parts]),
        )

    def fetch(self, rows: Rows) -> tuple[Tensor, Tensor, Tensor | None]:
        """Inputs, targets and, in the `task` setting, what to add to each row's logits to close
        the outputs of other tasks."""
        x, y = self.streams.fetch(rows.index, rows.task)
        return x, y, None if self._by_task is None else self._by_task[torch.from_numpy(rows.task)]

    def closed(
        self, client: int, positions: Iterable[int], met: Iterable[int] = ()
    ) -> Tensor | None:
        """In the `class` setting, what to add to logits to close the classes that are neither in
        the client's tasks at `positions` nor in the tasks `met`. None if nothing is closed."""
        if self.catalog.setting != "class" or not self.objective.supervised:
            return None
        order = self.roster.orders[client]
        tasks = frozenset((*(order[p] for p in positions), *met))
        if tasks not in self._closed:
            bias = self._bias(tasks)
            self._closed[tasks] = bias if bias.any() else None
        return self._closed[tasks]

    def _bias(self, tasks: Iterable[int]) -> Tensor:
        bias = torch.full((self.catalog.outputs,), -torch.inf, dtype=self.layout.dtype)
        bias[[output for task in tasks for output in self.catalog.tasks[task].outputs]] = 0
        return bias.to(self.layout.device)

    def _sample(self) -> Tensor:
        client, position = np.unravel_index(self.roster.sizes.argmax(), self.roster.sizes.shape)
        rows = self.rows(int(client), [int(position)], "train")
        rows = rows[np.arange(8) % len(rows)]
        return self.streams.fetch(rows.index, rows.task)[0]
