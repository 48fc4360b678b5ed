"""The models that a run or a site has left in its folder, ready to predict."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from fedcl.core.errors import InputError, suggest
from fedcl.core.formats import read_versioned
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.core.tensors import Tensors
from fedcl.core.trust import opening
from fedcl.data import Catalog, Indices
from fedcl.data.orders import draw_orders
from fedcl.data.record import DataRecord
from fedcl.data.scaling import Scaling
from fedcl.inference.in_use import folder_in_use
from fedcl.inference.pixels import stored_pixels
from fedcl.inference.predictor import Predictor
from fedcl.inference.saved import last_ending, read_model, read_version, saved_shapes
from fedcl.methods import Layout
from fedcl.metrics.names import ScoredModel
from fedcl.migrations.records import read_data_record
from fedcl.scenario import Overrides, Scenario, load_scenario

if TYPE_CHECKING:
    from fedcl.data.own.unseen import Unseen

Name = int | str
_CPU = torch.device("cpu")
_VALUES_AT_ONCE = 1 << 18
_LONGEST_NAME = 120
"""File systems take 255 bytes, and encoding makes a letter up to 12."""
_log = logging.getLogger(__name__)


class TrainedModel(nn.Module):
    """A trained model together with its run's input scaling and logit mask.

    It takes unscaled values in the order of `columns`, or pixels as floats from 0 to 1 or as
    `uint8`. It gives a logit for each of `labels`, which is minus infinity for a class that was
    closed in scoring. A regression gives each of its `targets` instead, in the user's units.
    """

    def __init__(
        self,
        run: "TrainedRun",
        predictor: Predictor,
        labels: Sequence[str],
        open_: Sequence[int],
        version: str,
        *,
        client: str | None = None,
    ) -> None:
        super().__init__()
        self._client = client
        self.version = version
        """Such as `v60-3fa9c1d2`: the rounds that it was trained for, and a hash of its weights."""
        self._predictor = predictor
        self._run = run
        self.labels = tuple(labels)
        self.columns = tuple(run.catalog.record["columns"])
        objective = run.layout.objective
        self.targets = objective.targets
        width = run.catalog.outputs if objective.has_head else 0
        axes = [1] * (len(objective.output_shape) - 1)
        closed = torch.full((width, *axes), -torch.inf, dtype=run.layout.dtype)
        closed[list(open_)] = 0
        self._closed = nn.Buffer(closed.to(run.layout.device), persistent=False)
        self.eval()

    @property
    def network(self) -> nn.Module:
        """The bare network, which takes scaled inputs."""
        return self._predictor.network

    def forward(self, x: Tensor) -> Tensor:
        """For a batch of unscaled inputs, the logits, the targets or a density model's outputs."""
        run = self._run
        takes_images = len(run.catalog.input_shape) == 3
        binarize = run.scenario.data.binarize and takes_images
        if binarize or run.scaling.divisor != 1:
            x = stored_pixels(x, run.scaling.divisor, binarize)
        elif takes_images and not run.catalog.binary and x.dtype in (torch.uint8, torch.uint16):
            raise InputError(
                f"the model was trained on floats, and these pixels are {x.dtype}. Give floats: "
                "from 0 to 1 for a run on image files, or else in the units of its arrays."
            )
        return self.from_stored(self.without_marks(x))

    def without_marks(self, x: Tensor) -> Tensor:
        """The inputs, with NaN for each number that `data.missing_values` calls missing."""
        if not (self.columns and x.is_floating_point()):
            return x
        for mark in self._run.marks:
            x = torch.where(x == mark, torch.nan, x)
        return x

    def from_stored(self, x: Tensor) -> Tensor:
        """As `forward`, for values in the units in which the run stored its own rows."""
        outputs = self.masked(self.unmasked(self.scaled(x)))
        return self._run.layout.objective.in_user_units(outputs)

    def scaled(self, x: Tensor) -> Tensor:
        """Values in the run's stored units, filled in and scaled."""
        scaler = self._run.scaling.on(self._run.catalog.input_shape, x.device, torch.float64)
        return scaler(x.to(torch.float64, copy=True))

    def unmasked(self, scaled: Tensor) -> Tensor:
        """The outputs for inputs that are scaled already, before the logit mask."""
        outputs: Tensor = self._predictor(scaled.to(self._closed.dtype))
        return outputs

    def masked(self, outputs: Tensor) -> Tensor:
        """The outputs, with minus infinity for those that were closed in scoring."""
        return outputs + self._closed if len(self._closed) else outputs

    @explaining_out_of_memory()
    def predict(self, data: Any) -> list[Any]:
        """The label or target of each row of a file, a folder of images or a data frame.

        Several labels or targets come as a list, and a mask as an array. A row that has too few
        rows before it for a window gets None.
        """
        unseen = self._read(data)
        found: list[Any] = [None] * len(unseen.records)
        for inputs, block in answer(self, unseen.inputs, np.arange(len(unseen.rows))):
            predicted = self._run.layout.objective.predicted_answers(block, self.labels)
            for row, prediction in zip(unseen.rows[inputs].tolist(), predicted, strict=True):
                found[row] = prediction
        return found

    @explaining_out_of_memory()
    def probabilities(self, data: Any) -> Tensor:
        """The probabilities, of shape (rows, labels), for the same kinds of `data` as `predict`."""
        if self._run.catalog.target_kind != "labels":
            refusal = f"the model in {self._run.path} has no labels"
            self._run.layout.objective.require_classes(refusal)
        unseen = self._read(data)
        shape = len(unseen.records), len(self.labels or self.targets)
        found = torch.full(shape, torch.nan, dtype=self._closed.dtype)
        for inputs, block in answer(self, unseen.inputs, np.arange(len(unseen.rows))):
            found[unseen.rows[inputs]] = block
        return found

    def _read(self, data: Any) -> "Unseen":
        from fedcl.data.own.unseen import read_unseen

        self._run.need_labels()
        _log.info("Model %s answers.", self.version)
        run = self._run
        return read_unseen(run.scenario.data, run.catalog, data, (), client=self._client)


def in_blocks(model: TrainedModel, values: Any, rows: Indices) -> Iterator[tuple[Indices, Tensor]]:
    """Those rows of `values`, as many at a time as the model should take."""
    most = model._run.layout.model.rows_at_once
    step = min(max(_VALUES_AT_ONCE // int(np.prod(values.shape[1:])), 1), most)
    for start in range(0, len(rows), step):
        block = rows[start : start + step]
        yield block, torch.from_numpy(values[block])


@torch.no_grad()
def answer(model: TrainedModel, values: Any, rows: Indices) -> Iterator[tuple[Indices, Tensor]]:
    """Those rows of `values` a block at a time, each with its class probabilities or targets."""
    for block, stored in in_blocks(model, values, rows):
        outputs = model.from_stored(stored.to(model._closed.device)).cpu()
        yield block, model._run.layout.objective.predicted_values(outputs, stored)


class TrainedRun:
    """A run folder, or a site's state folder. It needs none of the training data.

    Own code that this user has not run before is refused, unless `trust_code` is set. A caller
    that holds the run's `scenario` may give it, and then the folder's is not read. `site` names
    the client whose models these are, for a folder that does not say so itself.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        overrides: Overrides = (),
        *,
        trust_code: bool = False,
        scenario: Scenario | None = None,
        site: str | None = None,
        device: torch.device = _CPU,
    ) -> None:
        path = Path(path).expanduser()
        summary = path / "summary.json"
        if summary.is_file() and read_versioned(summary).get("status") != "finished":
            path = last_ending(path)
        if (owner := path / "site.json").is_file():
            site = read_versioned(owner).get("client")
            path = folder_in_use(path)
        self.path = path
        self.site = site
        """The client whose state folder this is."""
        if not ((path / "model.safetensors").is_file() or (path / "clients").is_dir()):
            found = "its run has not finished" if path.is_dir() else "there is no such folder"
            if (path / "sites.json").is_file() and (path / "summary.json").is_file():
                found = "its run has not finished, or its models are in the sites' state folders"
            raise InputError(f"{path} holds no trained model: {found}")
        if scenario is None:
            with opening(path, trust_code):
                scenario = load_scenario(path / "scenario.yaml", overrides=overrides)
        self.scenario = scenario
        evaluation = scenario.evaluation
        self.scored: tuple[ScoredModel, ...] = (evaluation.model or "global", *evaluation.also)
        """The models that the run scored, the one behind its headline figures first."""
        record = cast(DataRecord, read_data_record(path / "data.json"))
        try:
            self.catalog = Catalog.from_record(record)
            self.scaling = Scaling.from_record(record["scaling"])
            named = scenario.clients.partition.by_column
            clients = record["agreement"]["clients"] if named else range(scenario.clients.count)
        except (ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path / 'data.json'} is damaged: {error!r}") from None
        self.tasks = [str(task.name) for task in self.catalog.tasks]
        tasks = scenario.tasks
        seed = scenario.seed
        orders = draw_orders(tasks.order, len(self.tasks), tasks.per_client, len(clients), seed)
        self.orders = dict(zip(map(str, clients), orders, strict=True))
        try:
            model = scenario.model.for_saved(saved_shapes(path) if scenario.model.weights else {})
        except (OSError, SafetensorError) as error:
            raise InputError(f"a model in {path} is damaged: {error}") from None
        dtype = scenario.training.torch_dtype
        self.layout = Layout(model, self.catalog, seed, device, dtype, objective=scenario.objective)

    @property
    def personal(self) -> bool:
        """Whether the run was scored by each client's own model."""
        return self.scored[0] != "global"

    @property
    def needs_task(self) -> bool:
        """Whether each task has outputs of its own, so that a prediction must be told the task."""
        return self.catalog.setting == "task" and len(self.tasks) > 1 and self.catalog.outputs > 0

    @cached_property
    def marks(self) -> list[float]:
        """The numbers that stand for a missing value in the run's tables."""
        marks = []
        for text in getattr(self.scenario.data, "missing_values", None) or ():
            with suppress(ValueError):
                marks.append(float(text))
        return marks

    def version(self, client: str | None = None) -> str:
        """The version of a client's model, or else of the site's or the global one."""
        return self._version(self._file(client or self.site, None, None))

    def tasks_of(self, client: str | None) -> list[str]:
        """The tasks that a client has learned, in its order."""
        return [self.tasks[at] for at in self._tasks_met(client)]

    def has_task_models(self) -> bool:
        """Whether the clients saved a model for each task."""
        return any(self.path.glob("clients/*/*.safetensors"))

    def need_labels(self) -> None:
        """Raise an `InputError` unless the model predicts labels or targets."""
        if not self.layout.objective.predicts:
            raise InputError(f"the model in {self.path} is a density model, and predicts no label")

    @explaining_out_of_memory()
    def model(
        self, client: Name | None, task: Name | None, scored: ScoredModel | None = None
    ) -> TrainedModel:
        """The model of a client and a task. With `scored`, exactly as the run scored that one."""
        if scored is not None and scored not in self.scored:
            hint = suggest(scored, set(self.scored))
            raise InputError(f"{self.path} scored no model '{scored}'. {hint}")
        client = self.site if client is None else str(client)
        met = self._tasks_met(client)
        chosen = met if task is None else [self._find_task(str(task), client, met)]
        if self.needs_task and len(chosen) > 1:
            names = suggest("", (self.tasks[at] for at in met))
            raise InputError(f"each task has outputs of its own, so name a task. {names}")
        labels = list(self.layout.objective.labels)
        if len(chosen) == 1 and labels:
            task_labels = self.catalog.record["model"]["tasks"][chosen[0]].get("labels", [])
            labels[: len(task_labels)] = task_labels
        file = self._file(client, None if task is None else str(task), scored)
        # Only in the task setting is a model told a row's task when it is scored.
        if self.catalog.setting == "class":
            chosen = self._tasks_met(None) if file.parent == self.path else met
        outputs = {output for at in chosen for output in self.catalog.tasks[at].outputs}
        if self.catalog.setting == "domain":
            outputs = set(range(self.catalog.outputs))
        try:
            methods = self.scenario.strategy, *self.scenario.learner.parts
            predictor = Predictor(self.layout, methods, self._read(file, client))
        except (OSError, SafetensorError, KeyError, RuntimeError) as error:
            raise InputError(f"{file} is damaged, or is not this model's: {error}") from None
        open_outputs = sorted(outputs) if self.layout.objective.has_head else []
        version = self._version(file)
        return TrainedModel(self, predictor, labels, open_outputs, version, client=client)

    def _version(self, file: Path) -> str:
        try:
            return read_version(file)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{file} is damaged: {error}") from None

    @cached_property
    def _task_files(self) -> dict[Name, str]:
        return file_names(self.tasks)

    @cached_property
    def _client_files(self) -> dict[Name, str]:
        return file_names(self.orders)

    def _read(self, file: Path, client: str | None) -> Tensors:
        """A saved model. The global one is scored with each client's own constants."""
        weights = read_model(self.path, file)
        if client is None or file.parent != self.path:
            return weights
        common = self.layout.initial()
        personal = self.layout.initial(list(self.orders).index(client))
        return weights | {name: t.clone() for name, t in personal.items() if t is not common[name]}

    def _tasks_met(self, client: str | None) -> list[int]:
        if client is None:
            return sorted({task for order in set(self.orders.values()) for task in order})
        if client not in self.orders:
            hint = suggest(client, list(self.orders)[:50])
            raise InputError(f"{self.path} has no client '{client}'. {hint}")
        return list(self.orders[client])

    def _find_task(self, task: str, client: str | None, met: list[int]) -> int:
        names = {self.tasks[at]: at for at in met}
        if task not in names:
            who = self.path if client is None else f"client {client}"
            raise InputError(f"{who} has not learned a task '{task}'. {suggest(task, names)}")
        return names[task]

    def _file(self, client: str | None, task: str | None, scored: ScoredModel | None) -> Path:
        shared = self.path / "model.safetensors"
        if client is None:
            if (scored or self.scored[0]) != "global" or not shared.is_file():
                hint = suggest("", list(self.orders)[:50])
                raise InputError(f"each client has a model of its own, so name a client. {hint}")
            return shared
        kind = scored or next((kind for kind in self.scored if kind != "global"), "global")
        files = []
        if kind != "global":
            stem = self._task_files[task] if kind == "local" and task is not None else None
            files = own_model_files(self.path, self._client_files[client], stem)
        for file in [*files, shared] if (scored or self.scored[0]) == "global" else files:
            if file.is_file():
                return file
        raise InputError(f"{self.path} holds no model of client {client}")


def own_model_files(folder: Path, client: str, task: str | None) -> list[Path]:
    """Where a client's own model may be, best first: its model for the task, then its only one.

    `client` and `task` are names from `file_names`.
    """
    stems = [client] if task is None else [f"{client}/{task}", client]
    return [folder / f"clients/{stem}.safetensors" for stem in stems]


def file_names(names: Iterable[Name]) -> dict[Name, str]:
    """A file name for each, distinct also where `A` and `a` are one file, as on macOS."""
    plain = {name: file_name(name) for name in names}
    uses = Counter(text.lower() for text in plain.values())
    return {
        name: text if uses[text.lower()] == 1 else file_name(name, capitals=False)
        for name, text in plain.items()
    }


def file_name(name: Name, capitals: bool = True) -> str:
    """A client's or task's name, percent-encoded so that it cannot be a path or a device."""
    text = quote(str(name), safe="").replace(".", "%2E")
    if not capitals:
        text = re.sub(r"(%..)|[A-Z]", lambda found: found[1] or f"%{ord(found[0]):X}", text)
    if len(text) > _LONGEST_NAME:
        return f"{text[:64]}+{hashlib.sha256(text.encode()).hexdigest()[:16]}"
    if re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", text, re.IGNORECASE):  # Windows keeps these
        return f"%{ord(text[0]):X}{text[1:]}"
    return text
