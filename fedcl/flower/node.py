"""One Flower node as a fedcl client: its rows, its model, and what it remembers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import ConfigRecord, Context
from pydantic import ValidationError
from torch import nn

from fedcl.client.state import STORED, ClientState
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.core.tensors import Tensors
from fedcl.data import Roster
from fedcl.flower.handshake import ALIVE, ModelSummary, NodeSetup, NodeSummary, client_half
from fedcl.flower.models import MakeModel, count_outputs, make, model_of, takes_whole_numbers
from fedcl.flower.rows import AppRows
from fedcl.models.adapters import merged
from fedcl.network import WEIGHTS
from fedcl.runtimes.executor import ClientExecutor
from fedcl.runtimes.remote.protocol import Packet
from fedcl.runtimes.remote.records import to_record, to_tensors
from fedcl.scenario import Scenario
from fedcl.scenario.resolved import ResolvedScenario

_RUN, _INITIAL, _STATES = "fedcl-run", "fedcl-initial", "fedcl-states"
_LOST = "this node has lost its state, or the server has not greeted it yet"


class NodeMemory:
    """What a node keeps in `Context.state`, since Flower may start a process for each message."""

    def __init__(self, context: Context) -> None:
        self._records = context.state

    def enter(self, run: str, query: Packet) -> None:
        """Join a run with the initial weights in `query`. Another run's states are dropped."""
        if _RUN not in self._records or self.run != run:
            self._records[_RUN], self._records[_STATES] = ConfigRecord({"run": run}), ConfigRecord()
            self._records[_INITIAL] = query.parts[WEIGHTS]

    @property
    def run(self) -> str:
        """The name that the server gave its run."""
        return self._fact("run")

    @property
    def initial(self) -> Tensors:
        """The `state_dict` that the run began with."""
        return to_tensors(self._records.array_records[_INITIAL])

    @property
    def setup(self) -> NodeSetup:
        """The node's client number, and the federation's tasks."""
        return NodeSetup.model_validate_json(self._fact("setup"))

    @setup.setter
    def setup(self, setup: NodeSetup) -> None:
        self._records[_RUN] = ConfigRecord({"run": self.run, "setup": setup.model_dump_json()})

    @property
    def serials(self) -> tuple[int, ...]:
        """The jobs whose resulting states are kept, in order."""
        return tuple(sorted(map(int, self._records[_STATES])))

    def load(self, serial: int | None, device: torch.device) -> ClientState:
        """The state that the server goes on from, which for None is a new client's.

        The server has accepted no other, so the others are dropped.
        """
        states, state = self._records.config_records[_STATES], ClientState()
        kept = {} if serial is None else {str(serial): states.get(str(serial), b"")}
        for data in kept.values():
            if not (data and isinstance(data, bytes)):
                raise RunError(_LOST)
            state = archive.from_bytes(data, STORED, device)
        self._records[_STATES] = ConfigRecord(kept)
        return state

    def save(self, serial: int, state: ClientState) -> None:
        """Keep the state that a job has led to, beside the one that it started from."""
        self._records.config_records[_STATES][str(serial)] = archive.to_bytes(state, STORED)

    def latest(self, device: torch.device) -> ClientState:
        """The newest state that is kept."""
        if not self.serials:
            raise InputError("this node has not trained yet")
        data: Any = self._records[_STATES][str(self.serials[-1])]
        state: ClientState = archive.from_bytes(data, STORED, device)
        return state

    def _fact(self, key: str) -> str:
        if key not in self._records.get(_RUN, {}):
            raise RunError(_LOST)
        return str(self._records[_RUN][key])


class Node:
    """A node's rows and model. After `set_up` it has an `executor` that trains and scores them."""

    def __init__(
        self, scenario: Scenario, model: MakeModel, tasks: Any, device: torch.device
    ) -> None:
        named = _by_name(tasks)
        self.device, self.names = device, list(named)
        self.rows = AppRows.read([part for pair in named.values() for part in pair], "tasks")
        self.sizes = [len(rows) for rows in self.rows.parts[::2]]
        if not any(self.sizes):
            raise InputError("no task has a training row", "tasks")
        module, training = make(model), scenario.training
        sample = self.rows.inputs[[0, -1]]
        self.whole_inputs = takes_whole_numbers(module, sample)
        self.outputs = count_outputs(module, sample, self.whole_inputs)
        if self.outputs:
            self.rows.check_labels(self.outputs, "tasks")
        wide = any(parameter.dtype is torch.float64 for parameter in module.parameters())
        if wide and "dtype" not in training.model_fields_set:
            training = training.model_copy(update={"dtype": "float64"})
        exact = 2 / torch.finfo(training.torch_dtype).eps
        if self.whole_inputs and self.rows.inputs.abs().max() > exact:
            cause = f"{training.dtype} holds whole numbers only up to {exact:,.0f}, and an input is"
            raise InputError(f"{cause} larger. Use float64.", "training.dtype")
        changes = {"model": model_of(model, module, self.whole_inputs), "training": training}
        self.scenario = scenario.model_copy(update=changes)
        self._setup: NodeSetup | None = None

    def summary(self, name: Any, states: tuple[int, ...]) -> NodeSummary:
        """What the server is told of this node."""
        scenario, rows = self.scenario, self.rows
        written = scenario.model_dump(mode="json", include={"learner", "compression", "seed"})
        settings = written | {
            "strategy": client_half(scenario.strategy),
            "setting": scenario.tasks.setting,
            "dtype": scenario.training.dtype,
            "input_shape": tuple(rows.inputs.shape[1:]),
            "whole_inputs": self.whole_inputs,
            "outputs": self.outputs,
        }
        tasks = []
        for position, task in enumerate(self.names):
            labels: list[int] = []
            if self.outputs and rows.labels is not None and scenario.tasks.setting != "domain":
                both = np.concatenate(rows.parts[2 * position : 2 * position + 2])
                labels = np.unique(rows.labels[both]).tolist()
            tasks.append({"name": task, "rows": self.sizes[position], "labels": labels})
        facts = {"name": name, "settings": settings, "tasks": tasks, "states": states}
        facts["binary"] = bool(((rows.inputs == 0) | (rows.inputs == 1)).all())
        facts["bounded"] = bool(((rows.inputs >= 0) & (rows.inputs <= 1)).all())
        try:
            return NodeSummary.model_validate(facts, strict=False)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(first["msg"], ".".join(map(str, first["loc"][:3]))) from None

    def set_up(self, memory: NodeMemory) -> None:
        """Resolve the scenario for the tasks that the server has settled, unless that is done."""
        if (setup := memory.setup) == self._setup:
            return
        if len(setup.order) != len(self.sizes):
            cause = f"there were {len(setup.order)} when the run began, and are {len(self.sizes)}"
            raise InputError(cause, "tasks")
        # A node knows nothing of the others' rows.
        sizes = np.zeros((setup.clients, len(self.sizes)), np.int64)
        sizes[setup.client] = self.sizes
        roster = Roster(tuple(range(setup.clients)), (setup.order,) * setup.clients, sizes)
        streams = self.rows.client_streams(setup.catalog, roster, setup.client)
        self.resolved = ResolvedScenario(
            self.scenario, setup.catalog, roster, self.device, initial=memory.initial
        )
        self.executor = ClientExecutor(self.resolved, streams)
        self.client, self._setup = setup.client, setup

    def describe_model(self) -> Packet:
        """All that a server must know of the model and the learner in order to merge updates."""
        resolved = self.resolved
        layout, capabilities, shared = resolved.layout, resolved.capabilities, resolved.shared
        summary = ModelSummary(
            trainable=layout.trainable,
            buffers=layout.buffers,
            shared=shared,
            kernels=layout.kernels,
            canonical={name: first for name, first in layout.canonical.items() if name != first},
            settles=layout.settles,
            starts=layout.starts,
            bounds=None if capabilities.bounds is None else dict(capabilities.bounds),
            personal=capabilities.personal,
            has_global=capabilities.has_global,
            score=resolved.score,
        )
        added = {name: layout.initial()[name] for name in layout.added if name in shared}
        return Packet(summary, {WEIGHTS: to_record(added), ALIVE: to_record(layout.alive)})

    def local_model(self, memory: NodeMemory, position: int | None) -> nn.Module:
        """The node's own model, as it is scored on its task at `position`."""
        capabilities, state = self.resolved.capabilities, memory.latest(self.device)
        if not self.resolved.keeps_weights:
            raise InputError("nodes have no models of their own. Load the result's `arrays`.")
        if capabilities.predict or capabilities.bounds:
            raise InputError("this learner's model is not the bare module. Run it from a scenario.")
        position = state.position if position is None else position
        if not 0 <= position <= state.position:
            raise InputError(f"this node has trained on tasks 0 to {state.position}", "position")
        models = self.executor.evaluator.final_models(self.client, state, state.position + 1)
        return self.resolved.layout.load(merged(models.tasks.get(position, models.model)))


def _by_name(tasks: Any) -> dict[Any, Any]:
    try:
        named = dict(tasks if isinstance(tasks, Mapping) else enumerate(tasks))
    except TypeError:
        named = {}
    if not named or not all(isinstance(p, tuple | list) and len(p) == 2 for p in named.values()):
        raise InputError("its function must return one (train, test) pair for each task", "tasks")
    return named
