"""Which of a Grid's nodes take part, and what the server learns from them."""

import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from flwr.app import Message
from flwr.serverapp import Grid

from fedcl.core.errors import InputError, RunError
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog, Roster, Task
from fedcl.data.scaling import Scaling
from fedcl.flower import plain
from fedcl.flower.described import layout_from
from fedcl.flower.handshake import (
    ModelSummary,
    NodeQuery,
    NodeSetup,
    NodeSummary,
    Settings,
    client_half,
)
from fedcl.flower.models import make, model_of
from fedcl.flower.options import ServerOptions
from fedcl.methods import BaseStrategy, Layout
from fedcl.network import Compression
from fedcl.runtimes.executor import choose_device
from fedcl.runtimes.remote.protocol import Packet, Refusal, is_packet, pack_weights
from fedcl.runtimes.remote.records import TTL_S
from fedcl.scenario.comparison import differences

POLL_S = 0.5


@dataclass
class Member:
    """A client of the federation."""

    name: int | str
    """Its `partition-id`, or else its node id."""
    node: int | None
    """None while it must be greeted again."""
    summary: NodeSummary | None
    """None for a plain Flower client."""


def read_packet(reply: Message) -> Packet:
    """The packet in a node's reply. Raises ValueError with the cause if the node failed."""
    if reply.has_error():
        raise ValueError(f"it failed: {reply.error.reason or reply.error.code}"[:1000])
    packet = Packet.read(reply)
    if isinstance(packet.header, Refusal):
        raise ValueError(packet.header.reason)
    return packet


class Members:
    """Greets new nodes, and numbers them as clients. The first nodes settle the tasks and model."""

    def __init__(
        self, strategy: BaseStrategy, initial: Tensors, note: Callable[[str], None]
    ) -> None:
        self.strategy, self.initial, self.note = strategy, initial, note
        self.clients: list[Member] = []
        self.online: list[int] = []
        """The clients that can be sent work."""
        self.settings: Settings | None = None
        self.catalog: Catalog | None = None
        self.model: tuple[ModelSummary, Layout] | None = None
        self._run = secrets.token_hex(8)
        self._refused: dict[int, str] = {}

    def refresh(
        self, grid: Grid, config: Mapping[str, Any], options: ServerOptions, timeout_s: float
    ) -> list[int]:
        """Wait for enough nodes, and greet the new ones. Returns the clients that were greeted."""
        nodes, self._refused = _await_nodes(grid, options.needed, timeout_s, self.note), {}
        for member in self.clients:
            member.node = member.node if member.node in nodes else None

        def ask(packets: Mapping[int, Packet]) -> dict[int, Message]:
            sent = [
                Message(p.records(config), n, p.message_type, ttl=TTL_S) for n, p in packets.items()
            ]
            replies = grid.send_and_receive(sent, timeout=timeout_s) if sent else ()
            return by_node(sent, replies)

        new = sorted(nodes - {member.node for member in self.clients})
        query = Packet(NodeQuery(run=self._run), pack_weights(self.initial)) if new else None
        greeted = self._admit(new, ask(dict.fromkeys(new, query) if query else {}), options)
        self._set_up(greeted, ask, options)
        self.online = [c for c, member in enumerate(self.clients) if member.node is not None]
        if len(self.online) < options.needed:
            causes = " ".join(f"Node {n}: {why}." for n, why in list(self._refused.items())[:5])
            raise RunError(
                f"{len(self.online)} of {len(nodes)} nodes can take part, and a round needs "
                f"{options.needed}. {causes}"
            )
        return [client for client in greeted if self.clients[client].node is not None]

    def roster(self, least_tasks: int) -> Roster:
        """The clients and their tasks. A plain client is taken to have `least_tasks`."""
        tasks = [member.summary.tasks if member.summary else None for member in self.clients]
        orders = tuple(
            self._order(member.summary) if member.summary else tuple(range(least_tasks))
            for member in self.clients
        )
        sizes = np.zeros((len(orders), max(map(len, orders))), np.int64)
        for client, own in enumerate(tasks):
            sizes[client, : len(orders[client])] = [task.rows for task in own] if own else 1
        return Roster(tuple(member.name for member in self.clients), orders, sizes)

    def _admit(
        self, nodes: list[int], replies: Mapping[int, Message], options: ServerOptions
    ) -> list[int]:
        """Give each usable node a client number. Returns those numbers."""
        summaries: dict[int, NodeSummary] = {}
        others: dict[int, str] = {}
        for node in nodes:
            try:
                if (reply := replies.get(node)) is None:
                    raise ValueError("it did not answer in time")
                if is_packet(reply):
                    summaries[node] = read_packet(reply).expect(NodeSummary)
                    self._check_methods(summaries[node].settings, options)
                else:
                    others[node] = f" ({reply.error.reason})"[:300] if reply.has_error() else ""
            except ValueError as error:
                summaries.pop(node, None)
                self._refuse(node, str(error))
        names = {n: n if s.name is None else s.name for n, s in summaries.items()}
        ranked = sorted(summaries, key=lambda n: (isinstance(names[n], str), names[n]))
        if ranked and self.model is None:
            self.settings = summaries[ranked[0]].settings
            alike = [summaries[n] for n in ranked if summaries[n].settings == self.settings]
            self.catalog = _catalog(self.settings, alike)
        greeted = []
        for node in [*ranked, *others]:
            try:
                if node in others:
                    self._check_plain(others[node])
                else:
                    self._check_alike(summaries[node])
                greeted.append(
                    self._number(Member(names.get(node, node), node, summaries.get(node)))
                )
            except ValueError as error:
                self._refuse(node, str(error))
        return greeted

    def _check_methods(self, settings: Settings, options: ServerOptions) -> None:
        if found := differences(settings.strategy, client_half(self.strategy), "the server"):
            raise ValueError(f"its strategy is not the server's: {found}")
        if options.compression is None:
            # A node must not be able to make the server import code.
            if ":" in "".join(_kinds(settings.compression)):
                raise ValueError("it uses a codec of your own. Pass `compression=` to `start` too")
            return
        own = Compression.model_validate(options.compression).model_dump(mode="json")
        if found := differences(settings.compression, own, "the server"):
            raise ValueError(f"its compression is not the server's: {found}")

    def _check_alike(self, summary: NodeSummary) -> None:
        if self.settings is None or self.catalog is None:
            raise ValueError("it runs client_app, and the run began with plain clients alone")
        own, agreed = (s.model_dump(mode="json") for s in (summary.settings, self.settings))
        if found := differences(own, agreed, "the first node"):
            raise ValueError(found)
        known = {task.name: set(task.outputs) for task in self.catalog.tasks}
        for task in summary.tasks:
            if task.name not in known or not set(task.labels) <= known[task.name]:
                raise ValueError(f"its task {task.name}, or a class of it, is new to the run")

    def _check_plain(self, error: str) -> None:
        settings = self.settings
        usual = settings is None or (
            settings.compression == Compression().model_dump(mode="json")
            and settings.learner == {"kind": "finetune"}
        )
        if not (only_weights := plain.only_weights_travel(self.strategy)) or not usual:
            who = "The other nodes' settings need" if only_weights else "The strategy needs"
            raise ValueError(f"it does not run fedcl.flower.client_app{error}. {who} that")

    def _number(self, new: Member) -> int:
        for client, member in enumerate(self.clients):
            if member.name != new.name:
                continue
            if member.node is not None:
                raise ValueError(f"node {member.node} has the partition-id {new.name} already")
            if member.summary and new.summary and member.summary.tasks != new.summary.tasks:
                raise ValueError("its tasks or its numbers of rows are not those that it had")
            self.clients[client] = new
            return client
        self.clients.append(new)
        return len(self.clients) - 1

    def _set_up(
        self,
        greeted: list[int],
        ask: Callable[[Mapping[int, Packet]], dict[int, Message]],
        options: ServerOptions,
    ) -> None:
        """Send the tasks to the nodes that run `client_app`, and learn the model from them."""
        packets, members = {}, {}
        for client in greeted:
            member = self.clients[client]
            if member.summary and member.node is not None and self.catalog:
                order, count = self._order(member.summary), len(self.clients)
                setup = NodeSetup(client=client, clients=count, catalog=self.catalog, order=order)
                packets[member.node], members[member.node] = Packet(setup), member
        replies = ask(packets)
        for node, member in members.items():
            try:
                if node not in replies:
                    raise ValueError("it did not answer in time")
                self._learn_model(read_packet(replies[node]), options)
            except InputError:
                raise
            except ValueError as error:
                member.node = None
                self._refuse(node, str(error))
        if self.model is None and any(member.node is not None for member in self.clients):
            floats = tuple(name for name, t in self.initial.items() if t.is_floating_point())
            counters = tuple(name for name in self.initial if name not in floats)
            summary = ModelSummary(trainable=floats, buffers=counters, shared=floats + counters)
            self.settings = self.catalog = None
            self._learn_model(Packet(summary), options)

    def _learn_model(self, reply: Packet, options: ServerOptions) -> None:
        summary, settings = reply.expect(ModelSummary), self.settings
        if self.model is None:
            catalog = self.catalog or Catalog((), "domain", (), (), False, {})
            seed, dtype = (settings.seed, getattr(torch, settings.dtype)) if settings else (0, None)
            device = choose_device(options.device)
            model = None
            if settings and options.model:
                model = model_of(options.model, make(options.model), settings.whole_inputs)
            self.model = (
                summary,
                layout_from(reply, self.initial, model, catalog, seed, device, dtype),
            )
        own, agreed = (s.model_dump(mode="json") for s in (summary, self.model[0]))
        if found := differences(own, agreed, "the first node"):
            raise ValueError(f"its model is not the others': {found}")

    def _order(self, summary: NodeSummary) -> tuple[int, ...]:
        names = [task.name for task in self.catalog.tasks] if self.catalog else []
        return tuple(names.index(task.name) for task in summary.tasks)

    def _refuse(self, node: int, reason: str) -> None:
        self._refused[node] = reason.rstrip(".")
        self.note(f"Node {node} is left out: {self._refused[node]}.")


def by_node(sent: list[Message], replies: Any) -> dict[int, Message]:
    """Each node's reply. An error about a node that is gone comes from the SuperLink instead."""
    asked = {m.metadata.message_id: m.metadata.dst_node_id for m in sent if m.metadata.message_id}
    return {asked.get(r.metadata.reply_to_message_id, r.metadata.src_node_id): r for r in replies}


def _await_nodes(
    grid: Grid, needed: int, timeout_s: float, note: Callable[[str], None]
) -> set[int]:
    until = time.monotonic() + timeout_s
    while len(nodes := set(grid.get_node_ids())) < needed:
        if time.monotonic() >= until:
            raise RunError(f"waited {timeout_s:g} s for {needed} nodes, and {len(nodes)} came")
        note(f"Waiting for {needed} nodes, of which {len(nodes)} are connected.")
        time.sleep(POLL_S)
    return nodes


def _catalog(settings: Settings, summaries: list[NodeSummary]) -> Catalog:
    """Tasks of one name are one task, which has the classes that any node has in it."""
    every = range(settings.outputs)
    classes: dict[int | str, set[int]] = {}
    for task in (task for summary in summaries for task in summary.tasks):
        own = every if settings.setting == "domain" else task.labels
        classes.setdefault(task.name, set()).update(label for label in own if label in every)
    names = sorted(classes, key=lambda name: (isinstance(name, str), name))
    tasks = tuple(Task(name, tuple(sorted(classes[name]))) for name in names)
    binary = all(summary.binary for summary in summaries)
    labels = tuple(map(str, every))
    # A model that generates inputs must know if they are bounded, as scaled pixels are.
    record = {"scaling": Scaling(255 if all(s.bounded for s in summaries) else 1).record()}
    return Catalog(settings.input_shape, settings.setting, tasks, labels, binary, record)


def _kinds(tree: Any) -> list[str]:
    """Every text in a tree of JSON, any of which might be taken for a kind."""
    if isinstance(tree, dict | list):
        return [k for v in (tree.values() if isinstance(tree, dict) else tree) for k in _kinds(v)]
    return [tree] if isinstance(tree, str) else []
