"""Scores a finished run's saved models on the held-out rows of all clients together.

A client's own model has an easier test on the client's own skewed rows than a global model has on
everyone's. Here both answer the same questions: for each client and each of its tasks, all
clients' rows of that task, with the outputs of that client's tasks open.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from fedcl.core.errors import InputError, RunError
from fedcl.core.formats import read_json
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.evaluation.scoring import ScoringJob, score_rows
from fedcl.inference.trained import file_names
from fedcl.methods.context import Rows
from fedcl.metrics.classification import balanced_accuracy, macro_f1
from fedcl.metrics.continual import mean, mean_score, pooled
from fedcl.results import RunFolder, load_run
from fedcl.results.tables import read_rows
from fedcl.runtimes.executor import choose_device, prepare
from fedcl.scenario import Scenario
from fedcl.training.context import TrainingContext

FILE = "common.json"
MOST_CLIENTS = 100
MOST_ROWS = 5000
"""Of one task. Beyond these two bounds, a sample is drawn from the run's seed."""
TOLERANCE = 0.02
"""How far saved models may score from the run's record: absolute up to 1, and relative above."""
_ROWS_AT_ONCE = 256

Recorded = dict[int, dict[int, float | None]]
"""By client and position, the run's last score on the client's own rows."""
Confusion = Counter[tuple[str, str | None]]
"""The number of rows of each (label, predicted label)."""


def read_common(folder: Path) -> dict[str, Any]:
    """What `write_common` left: the scores, `clients` and `rows`, or else an `error`."""
    try:
        return read_json(folder / FILE)
    except InputError as error:
        return {"error": str(error)}


def write_common(folder: Path, scenario: Scenario, device: str, cohort: int | None) -> None:
    """Score the finished run of `scenario`. A failure is written down, and not raised."""
    try:
        found = _SavedRun(folder, scenario, device, cohort).score()
    except (InputError, RunError) as error:
        found = {"error": str(error)}
    except Exception as error:  # Own code may raise anything.
        found = {"error": f"{type(error).__name__}: {error}"}
    RunFolder(folder).write_json(FILE, found)


class _SavedRun:
    """A run's data, and the models in its folder."""

    def __init__(self, folder: Path, scenario: Scenario, device: str, cohort: int | None) -> None:
        self.folder, self.split = folder, scenario.evaluation.split
        self.resolved, streams = prepare(scenario, choose_device(device))
        resolved = self.resolved
        self.context = TrainingContext(resolved, streams, reference=cohort == 1)
        self.personal = resolved.models[0] != "global"
        self._predict = resolved.capabilities.predict if self.personal else None
        self._client_files = file_names(resolved.roster.names)
        self._task_files = file_names(task.name for task in resolved.catalog.tasks)
        self._common: dict[int, Rows] = {}
        self._loaded: tuple[Path, Tensors] | None = None

    def score(self) -> dict[str, Any]:
        """The summary's final scores, had each client held all clients' rows of its tasks."""
        layout, orders = self.resolved.layout, self.resolved.roster.orders
        shared = not (
            self.personal or layout.model.personal_constants or self.context.objective.probe
        )
        answered: dict[Hashable, tuple[float, Confusion]] = {}
        confusion: Confusion = Counter()
        scores, asked, checks = [], [], []
        for client, recorded in self._recorded().items():
            known = range(max(recorded) + 1)
            tasks = frozenset(orders[client][position] for position in known)
            for position, own_score in recorded.items():
                task = orders[client][position]
                if not len(rows := self._rows(task)):
                    continue
                key = (tasks if shared else client), task
                if key not in answered:
                    answered[key] = self._answer(client, position, known, rows)
                scores.append((client, answered[key][0]))
                confusion.update(answered[key][1])
                asked.append((client, task))
                if self.personal and own_score is not None:
                    own = self.context.rows(client, [position], self.split)
                    checks.append((own_score, self._answer(client, position, known, own)[0]))
        _check_saved_models(checks)
        cells = [(label, predicted, n) for (label, predicted), n in confusion.items()]
        return {
            "score": mean_score(scores),
            "pooled": pooled([s for _, s in scores], [len(self._rows(t)) for _, t in asked]),
            "balanced_accuracy": balanced_accuracy(cells),
            "macro_f1": macro_f1(cells),
            "baseline": self._baseline(asked),
            "clients": len(dict(asked)),
            "rows": sum(map(len, self._common.values())),
        }

    def _recorded(self) -> Recorded:
        """The tasks that each sampled client had begun when the run ended, with their scores."""
        resolved, last = self.resolved, load_run(self.folder).summary["rounds"]
        drawn = generator(resolved.seed, "common clients").permutation(resolved.clients)[
            :MOST_CLIENTS
        ]
        clients = {str(resolved.roster.names[client]): client for client in drawn.tolist()}
        recorded: Recorded = defaultdict(dict)
        columns = "round", "model", "client", "stage", "boundary", "position", "score"
        for row in read_rows(self.folder, "evaluations", *columns):
            number, model, name, stage, boundary, position, score = row
            # At a boundary, a position past the stage is a look ahead at a task not yet begun.
            begun = position <= stage or not boundary
            if number == last and model == resolved.models[0] and name in clients and begun:
                recorded[clients[name]][position - 1] = score
        return recorded

    def _rows(self, task: int) -> Rows:
        """The task's scored rows of all clients that have it."""
        if task not in self._common:
            held = [
                self.context.streams.rows(client, order.index(task), self.split)
                for client, order in enumerate(self.resolved.roster.orders)
                if task in order
            ]
            index = np.unique(np.concatenate(held))
            draw = generator(self.resolved.seed, "common rows", task)
            self._common[task] = Rows(index, np.full(len(index), task)).sample(MOST_ROWS, draw)
        return self._common[task]

    def _answer(
        self, client: int, position: int, known: range, rows: Rows
    ) -> tuple[float, Confusion]:
        """The score of the client's model for one of its tasks, and a classifier's confusion."""
        weights, closed = self._weights(client, position), self.context.closed(client, known)
        question = ScoringJob(weights, rows, closed, self._predict, client, known)
        classifies = self.context.objective.has_confusion
        (score,), (_, labels, answers) = score_rows(
            self.context, [question], 1, keep_answers=classifies
        )
        names = self.resolved.catalog.output_names
        pairs = zip(labels.tolist(), answers.tolist(), strict=True)
        return score, Counter((names[y], names[said] if said >= 0 else None) for y, said in pairs)

    def _weights(self, client: int, position: int) -> Tensors:
        resolved, layout = self.resolved, self.resolved.layout
        file = self.folder / "model.safetensors"
        if self.personal:
            stem = f"clients/{self._client_files[resolved.roster.names[client]]}"
            task = self._task_files[
                resolved.catalog.tasks[resolved.roster.orders[client][position]].name
            ]
            file = self.folder / f"{stem}/{task}.safetensors"
            if resolved.models[0] == "latest" or not file.is_file():
                file = self.folder / f"{stem}.safetensors"
        if not file.is_file():
            raise InputError(f"its folder has no {file.relative_to(self.folder).as_posix()}")
        if self._loaded is None or self._loaded[0] != file:
            # The file repeats tied tensors, and a global one lacks each client's own constants.
            saved = {
                name: tensor.to(layout.device, copy=True)
                for name, tensor in load_file(file).items()
                if layout.canonical.get(name, name) == name and name not in layout.fixed
            }
            self._loaded = file, saved
        return layout.initial(client) | self._loaded[1]

    def _baseline(self, asked: list[tuple[int, int]]) -> float | None:
        """The score of always answering the majority class, of each task in the `task` setting."""
        if not self.context.objective.has_confusion or not asked:
            return None
        catalog, clients = self.resolved.catalog, np.bincount([client for client, _ in asked])
        weights: dict[int, float] = defaultdict(float)
        for client, task in asked:
            weights[task] += 1 / (clients[client] * np.count_nonzero(clients))
        shares = np.zeros(catalog.outputs)
        for task, weight in weights.items():
            rows = self._rows(task)
            blocks = (rows[at : at + _ROWS_AT_ONCE] for at in range(0, len(rows), _ROWS_AT_ONCE))
            labels = torch.cat([self.context.fetch(block)[1] for block in blocks]).cpu().numpy()
            shares += weight * np.bincount(labels, minlength=catalog.outputs) / len(rows)
        if catalog.setting == "task":
            return float(sum(shares[list(catalog.tasks[task].outputs)].max() for task in weights))
        return float(shares.max())


def _check_saved_models(checks: list[tuple[float, float]]) -> None:
    """Refuse models that do not repeat the run's scores. Each pair is (recorded, found)."""
    recorded, found = (mean(pair[side] for pair in checks) or 0.0 for side in (0, 1))
    if abs(found - recorded) > TOLERANCE * max(1, abs(recorded)):
        raise RunError(
            f"its saved models score {found:.4f} on their own rows, where the run recorded "
            f"{recorded:.4f}. Delete the run's folder to repeat it"
        )
