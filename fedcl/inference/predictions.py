"""Predictions for a file, each row by the model of its own client and task."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.core.tensors import nbytes
from fedcl.data import Indices
from fedcl.data.examples import Grouping, Mask
from fedcl.data.holdings import Shares
from fedcl.data.own.options import Role
from fedcl.data.own.records import Records
from fedcl.data.own.unseen import Unseen, read_unseen
from fedcl.inference.trained import TrainedModel, TrainedRun, answer

_VALUES_IN_A_BLOCK = 1 << 22
_BYTES_OF_LOADED_MODELS = 256 << 20


@dataclass(frozen=True)
class Predictions:
    """For each row of a file, the probability of each label or the value of each target."""

    rows: list[str]
    """Where in the file each row is: its number, its index, or the path of its image."""
    names: list[str]
    blocks: Iterator[NDArray[np.float64]]
    """The values of successive rows, of the shape (rows, names). Each is computed when it is
    asked for, because a long file with many labels has more values than fit in memory."""
    known: Mask
    """False for a row that has too few rows before it for a window."""
    versions: list[str | None]
    """The version of the model that answers each row."""


@dataclass(frozen=True)
class Assigned:
    """A file's inputs, each with the model that answers it."""

    unseen: Unseen
    groups: Indices
    """For each input, the number of its model."""
    model_of: Callable[[int], TrainedModel]

    @property
    def models(self) -> range:
        """The numbers of the models."""
        return range(int(self.groups.max()) + 1)


def assign(
    run: TrainedRun, file: Path, client: str | None, task: str | None, *, answered: bool = False
) -> Assigned:
    """Read `file`, and find each row's model. `client` and `task` replace each row's own."""
    run.need_labels()
    roles: list[Role] = []
    if client is None and run.site is None and run.personal:
        roles += ["client"] if run.scenario.clients.partition.by_column else []
    if task is None and run.scenario.tasks.kind == "column":
        roles += ["task"] if run.needs_task or run.has_task_models() else []
    unseen = read_unseen(
        run.scenario.data, run.catalog, file, roles, answered=answered, client=client or run.site
    )
    kept_roles = {role: column for role, column in unseen.records.roles.items() if role in roles}
    records = replace(unseen.records, roles=kept_roles)
    clients = _given(records, "client", client)
    tasks = _given(records, "task", task)
    pairs = ((clients.codes + 1) << 32 | (tasks.codes + 1))[unseen.rows]
    _, first, groups = np.unique(pairs, return_index=True, return_inverse=True)
    first_rows = unseen.rows[first]

    @lru_cache(max(1, _BYTES_OF_LOADED_MODELS // nbytes(run.layout.initial())))
    def model_of(group: int) -> TrainedModel:
        row = first_rows[group]
        when = _name(tasks, row)
        if task is None and not run.needs_task and when not in run.tasks:
            when = None  # A period that came after the run gets the latest model.
        try:
            return run.model(_name(clients, row), when)
        except InputError as error:
            where = f"{records.place(row)}: " if records.roles else ""
            raise InputError(where + error.message) from None

    return Assigned(unseen, groups, model_of)


def predict(run: TrainedRun, file: Path, client: str | None, task: str | None) -> Predictions:
    """Predict every row of `file`. `client` and `task`, if given, replace each row's own."""
    assigned = assign(run, file, client, task)
    unseen = assigned.unseen
    records = unseen.records
    # Every model is loaded here, so that a mistake is reported before any row is written.
    given: dict[str, None] = {}
    by_model = []
    for model in map(assigned.model_of, assigned.models):
        given |= dict.fromkeys(model.labels or model.targets)
        by_model.append(model.version)
    labels = list(dict.fromkeys(run.catalog.record["labels"]))
    if not given.keys() <= set(labels):  # Shared outputs, each for a label of every task.
        labels = list(given)
    known = np.zeros(len(records), dtype=np.bool_)
    known[unseen.rows] = True
    versions = np.full(len(records), None)
    versions[unseen.rows] = np.array(by_model, dtype=object)[assigned.groups]
    return Predictions(
        rows=[_short(records.place(row)) for row in range(len(records))],
        names=labels,
        blocks=_blocks(assigned, labels),
        known=known,
        versions=versions.tolist(),
    )


def predict_arrays(
    run: TrainedRun, file: Path, client: str | None, task: str | None
) -> dict[str, NDArray[Any]]:
    """For a model that gives each row an array, such as a mask: the content of an `.npz`."""
    assigned = assign(run, file, client, task)
    unseen = assigned.unseen
    shares = Shares.of(np.arange(len(unseen.rows)), assigned.groups, len(assigned.models))
    versions = []
    blocks: list[NDArray[Any]] = []
    for group in assigned.models:
        model = assigned.model_of(group)
        versions.append(model.version)
        blocks += (block.numpy() for _, block in answer(model, unseen.inputs, shares[group]))
    return {
        "row": np.array([_short(unseen.records.place(row)) for row in unseen.rows]),
        "prediction": np.concatenate(blocks)[np.argsort(shares.rows)],
        "model_version": np.array(versions)[assigned.groups],
    }


def _blocks(assigned: Assigned, labels: list[str]) -> Iterator[NDArray[np.float64]]:
    unseen = assigned.unseen
    places = {label: at for at, label in enumerate(labels)}
    step = max(1, _VALUES_IN_A_BLOCK // len(labels))
    for start in range(0, len(unseen.records), step):
        values = np.zeros((min(step, len(unseen.records) - start), len(labels)))
        inputs = np.flatnonzero((unseen.rows >= start) & (unseen.rows < start + step))
        present, members = np.unique(assigned.groups[inputs], return_inverse=True)
        shares = Shares.of(inputs, members, len(present))
        for share, group in enumerate(present.tolist()):
            model = assigned.model_of(group)
            names = model.labels or model.targets
            for answered, block in answer(model, unseen.inputs, shares[share]):
                rows = unseen.rows[answered] - start
                outputs = block.double().numpy()
                for output in np.flatnonzero(outputs.any(0)):
                    values[rows, places[names[output]]] += outputs[:, output]
        yield values


def _given(records: Records, role: Role, name: str | None) -> Grouping:
    everywhere = np.full(len(records), -1 if name is None else 0)
    return records.roles.get(role) or Grouping(everywhere, (name or "",))


def _name(groups: Grouping, row: int) -> str | None:
    return None if groups.codes[row] < 0 else groups.names[groups.codes[row]]


def _short(place: str) -> str:
    number = place.rpartition(" ")[2]
    return number if number.isdecimal() else place
