"""A Flower `ClientApp` that trains a user's own model on their own data sets."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import Mod
from torch import nn

from fedcl.core.errors import InputError, RunError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.data.catalog import Setting
from fedcl.flower import handshake
from fedcl.flower.models import MakeModel
from fedcl.flower.node import Node, NodeMemory
from fedcl.flower.rows import AppData
from fedcl.methods import BaseStrategy
from fedcl.runtimes.executor import choose_device
from fedcl.runtimes.remote import answers, protocol
from fedcl.runtimes.remote.protocol import Packet
from fedcl.scenario import load_scenario

LoadTasks = Callable[[Context], Sequence[Sequence[Any]] | Mapping[Any, Sequence[Any]]]
KEPT_NODES = 32
"""How many nodes' rows one process keeps in memory, where it answers for many."""
_log = logging.getLogger("flwr")


def client_app(
    strategy: BaseStrategy | str | Mapping[str, Any],
    *,
    model: MakeModel,
    tasks: LoadTasks,
    training: Mapping[str, Any] | None = None,
    learner: Any = "finetune",
    compression: Mapping[str, Any] | None = None,
    setting: Setting | None = None,
    seed: int = 0,
    device: str = "auto",
    mods: Sequence[Mod] = (),
    train_mods: Sequence[Mod] = (),
) -> "ContinualClientApp":
    """Make the `ClientApp` that answers a fedcl strategy's `start`.

    `model()` returns a new `nn.Module`. `tasks(context)` returns a pair of a training and a test
    data set for each of the node's tasks, as a list or as a dict by task name. `strategy`,
    `training`, `learner` and `compression` take what a scenario's keys of those names take.
    The `setting` is by default `task` for methods that keep parameters for each task, such as
    FedWeIT, and else `domain`.
    Flower's `mods` wrap every message, and `train_mods` the training messages alone.
    """
    if isinstance(model, nn.Module) or not callable(model):
        raise InputError("pass a function that returns a new nn.Module", "model")
    if not callable(tasks):
        raise InputError("pass a function that takes Flower's Context", "tasks")
    scenario = load_scenario(
        {
            "data": AppData(),
            "tasks": {"kind": "single", "setting": setting or "domain"},
            "strategy": strategy,
            "learner": learner,
            "training": training or {},
            "compression": compression or {},
            "seed": seed,
        }
    )

    methods = (scenario.strategy, *scenario.learner.parts)
    if setting is None and any(method.needs_task_labels for method in methods):
        by_task = scenario.tasks.model_copy(update={"setting": "task"})
        scenario = scenario.model_copy(update={"tasks": by_task})

    def open_node(context: Context) -> Node:
        try:
            loaded = tasks(context)
        except Exception as error:  # The user's own code may raise anything.
            cause = f"its function raised {type(error).__name__}: {error}"
            raise InputError(cause, "tasks") from error
        return Node(scenario, model, loaded, choose_device(device))

    return ContinualClientApp(open_node, mods, train_mods)


@dataclass
class _OpenNode:
    """A node whose rows are loaded, and the fedcl run that it was loaded for."""

    run: str
    node: Node


class ContinualClientApp(ClientApp):
    """Answers `train` and `evaluate` messages, and keeps each node's state in its `Context`."""

    def __init__(
        self, open_node: Callable[[Context], Node], mods: Sequence[Mod], train_mods: Sequence[Mod]
    ) -> None:
        super().__init__(mods=list(mods))
        self._open_node = open_node
        self._nodes: dict[int, _OpenNode] = {}
        self.train(mods=list(train_mods))(self._answer)
        self.evaluate()(self._answer)

    def local_model(self, context: Context, position: int | None = None) -> nn.Module:
        """The node's own model for its task at `position`, by default the latest.

        Under FedWeIT and other personal methods these are the models that are scored.
        """
        memory = NodeMemory(context)
        return self._ready(context, memory).local_model(memory, position)

    def _answer(self, message: Message, context: Context) -> Message:
        try:
            packet = self._reply(_read(message), context)
        except (InputError, RunError) as error:
            _log.error("%s", error, exc_info=error.__cause__)
            packet = protocol.refusal(error)
        return Message(packet.records(), reply_to=message)

    @explaining_out_of_memory()
    def _reply(self, packet: Packet, context: Context) -> Packet:
        memory, header = NodeMemory(context), packet.header
        if isinstance(header, handshake.NodeQuery):
            memory.enter(header.run, packet)
            name = context.node_config.get("partition-id")
            return Packet(self._node(context, memory).summary(name, memory.serials))
        if isinstance(header, handshake.NodeSetup):
            memory.setup = header
            return self._ready(context, memory).describe_model()
        node = self._ready(context, memory)
        if isinstance(header, protocol.TrainRequest):
            job = answers.read_job(node.executor, node.client, packet)
            start = memory.load(header.start, node.device)
            [(reply, state)] = node.executor.worker.train([(job, start)])
            memory.save(job.serial, state)
            return answers.upload(node.executor, reply)
        if isinstance(header, protocol.ScoreRequest):
            state = memory.load(header.start, node.device)
            return answers.score(node.executor, node.client, packet, state)
        raise RunError(f"client_app does not answer a '{header.kind}'. Use a strategy's `start`.")

    def _node(self, context: Context, memory: NodeMemory) -> Node:
        known = self._nodes.pop(context.node_id, None)
        if known is None or known.run != memory.run:
            known = _OpenNode(memory.run, self._open_node(context))
        self._nodes[context.node_id] = known
        if len(self._nodes) > KEPT_NODES:
            del self._nodes[next(iter(self._nodes))]
        return known.node

    def _ready(self, context: Context, memory: NodeMemory) -> Node:
        node = self._node(context, memory)
        node.set_up(memory)
        return node


def _read(message: Message) -> Packet:
    try:
        return Packet.read(message)
    except ValueError as error:
        raise RunError(
            f"client_app cannot read the server's message: {error}. Its ServerApp must start a "
            "strategy from fedcl.strategies."
        ) from None
