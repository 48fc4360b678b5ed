"""Predictions for a file, each row by the model of its own client and task."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.examples import Grouping, Mask
from fedcl.data.holdings import Shares
from fedcl.data.own.options import Role
from fedcl.data.own.records import Records
from fedcl.data.own.unseen import read_unseen
from fedcl.inference.trained import TrainedRun, answer


@dataclass(frozen=True)
class Predictions:
    """For each row of a file, the probability of each label or the value of each target."""

    rows: list[str]
    """Where in the file each row is: its number, its index, or the path of its image."""
    names: list[str]
    values: NDArray[np.float64]
    """Of the shape (rows, names)."""
    known: Mask
    """False for a row that has too few rows before it for a window."""


def predict(run: TrainedRun, file: Path, client: str | None, task: str | None) -> Predictions:
    """Predict every row of `file`. `client` and `task`, if given, replace each row's own."""
    run.need_labels()
    roles: list[Role] = []
    if client is None and run.site is None and run.personal:
        roles += ["client"] if run.scenario.clients.partition.by_column else []
    if task is None and run.scenario.tasks.kind == "column":
        roles += ["task"] if run.needs_task or run.has_task_models() else []
    unseen = read_unseen(run.scenario.data, run.catalog, file, roles)
    row_names = [_short(unseen.records.place(row)) for row in range(len(unseen.records))]
    own_roles = {role: own for role, own in unseen.records.roles.items() if role in roles}
    records = replace(unseen.records, roles=own_roles)
    clients, tasks = _given(records, "client", client), _given(records, "task", task)
    pairs, groups = np.unique(
        ((clients.codes + 1) << 32 | (tasks.codes + 1))[unseen.rows], return_inverse=True
    )
    shares = Shares.of(np.arange(len(groups)), groups, len(pairs))

    labels = list(dict.fromkeys(run.catalog.record["labels"]))
    answers = []
    for inputs in map(shares.__getitem__, range(len(pairs))):
        rows = unseen.rows[inputs]
        own, when = _name(clients, rows[0]), _name(tasks, rows[0])
        if task is None and not run.needs_task and when not in run.tasks:
            when = None  # A period that came after the run gets the latest model.
        try:
            model = run.model(own, when)
        except InputError as error:
            where = f"{records.place(rows[0])}: " if records.roles else ""
            raise InputError(where + error.message) from None
        answers.append(
            (
                rows,
                model.labels or model.targets,
                answer(model, unseen.inputs, inputs).double().numpy(),
            )
        )
    given = dict.fromkeys(name for _, names, _ in answers for name in names)
    if not given.keys() <= set(labels):  # Shared outputs, each for a label of every task.
        labels = list(given)
    places = {label: at for at, label in enumerate(labels)}
    values, known = np.zeros((len(records), len(labels))), np.zeros(len(records), dtype=np.bool_)
    for rows, names, chances in answers:
        known[rows] = True
        for output in np.flatnonzero(chances.any(0)):
            values[rows, places[names[output]]] += chances[:, output]
    return Predictions(row_names, labels, values, known)


def _given(records: Records, role: Role, name: str | None) -> Grouping:
    everywhere = np.full(len(records), -1 if name is None else 0)
    return records.roles.get(role) or Grouping(everywhere, (name or "",))


def _name(groups: Grouping, row: int) -> str | None:
    return None if groups.codes[row] < 0 else groups.names[groups.codes[row]]


def _short(place: str) -> str:
    number = place.rpartition(" ")[2]
    return number if number.isdecimal() else place
