"""What a run knows of its data without holding a row: all that a server needs."""

from dataclasses import dataclass
from itertools import chain
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import GetPydanticSchema

from fedcl.data.record import DataRecord, TargetKind, TargetsRecord
from fedcl.data.record import Setting as Setting

Split = Literal["train", "validation", "test"]
Indices = NDArray[np.int64]
_AS_IT_IS = GetPydanticSchema(lambda _, schema_of: schema_of(dict[str, Any]))
"""Lets a record travel with its keys and values untouched. The server checks it on admission."""


@dataclass(frozen=True)
class Task:
    """One task of the run: its name, and the model outputs that it uses."""

    name: int | str
    """What records call it: its number, or the value of its column."""
    outputs: tuple[int, ...]
    """The model outputs that its classes use. Empty for data without labels."""


@dataclass(frozen=True)
class Catalog:
    """The shapes and names on which every client and the server agree."""

    input_shape: tuple[int, ...]
    setting: Setting
    tasks: tuple[Task, ...]
    output_names: tuple[str, ...]
    """The label that each model output stands for."""
    binary: bool
    """Whether every input is 0 or 1."""
    record: Annotated[DataRecord, _AS_IT_IS]
    """The content of `data.json`, which has the fields above as its `model`."""

    @classmethod
    def from_record(cls, record: DataRecord) -> "Catalog":
        """Rebuilds the catalog from the content of `data.json`."""
        model = record["model"]
        tasks = tuple(Task(task["name"], tuple(task["outputs"])) for task in model["tasks"])
        shape = tuple(model["input_shape"])
        names = tuple(model["output_names"])
        return cls(shape, model["setting"], tasks, names, model["binary"], record)

    @property
    def targets(self) -> TargetsRecord | None:
        """What is to be predicted, if the data has that in place of one label for each row."""
        return self.record.get("targets")

    @property
    def target_kind(self) -> TargetKind | None:
        """What sort of `targets` the data has, if it has any."""
        return None if self.targets is None else self.targets.get("kind", "numbers")

    @property
    def outputs(self) -> int:
        """How many outputs the model has."""
        return len(self.output_names)


@dataclass(frozen=True)
class Roster:
    """Who takes part. Everywhere else a client is its index here, and a task its index above."""

    names: tuple[int | str, ...]
    """What records call each client: its number, or the value of its column."""
    orders: tuple[tuple[int, ...], ...]
    """Each client's tasks in its own order. A place in an order, from 0, is a position."""
    sizes: Indices
    """Training rows by client and position; 0 past the end of a shorter order."""

    def unlabelled_counts(self) -> Indices:
        """A column for each task of each client: client, position, task, -1 for no label, rows."""
        lengths = np.fromiter(map(len, self.orders), np.int64, len(self.orders))
        clients, positions = np.nonzero(np.arange(self.sizes.shape[1]) < lengths[:, None])
        tasks = np.fromiter(chain.from_iterable(self.orders), np.int64, len(clients))
        none = np.full(len(clients), -1)
        return np.stack([clients, positions, tasks, none, self.sizes[clients, positions]])
