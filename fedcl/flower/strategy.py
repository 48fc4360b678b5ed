"""The base of every strategy: two halves over tensors, and Flower's interface on top of them."""

import logging
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from pydantic import PrivateAttr
from torch import Tensor

from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors, all_finite
from fedcl.flower import records
from fedcl.methods.growth import Growth
from fedcl.methods.method import ClientHalf, dense, returned
from fedcl.methods.server import Server, Update, Visit
from fedcl.network import WEIGHTS, Part, Payload

EXAMPLES = "num-examples"
_log = logging.getLogger("fedcl")


class Strategy(ClientHalf, FlowerStrategy):
    """What is sent, and how it is merged. It knows nothing of clocks, transports or data sets.

    Write `merge`, and where the defaults do not fit, `send` here and `receive` and `reply` on the
    client. The remaining methods make it a Flower strategy, for use in any `ServerApp`.
    """

    uploads: ClassVar[tuple[str, ...]] = (WEIGHTS,)
    """The parts that every upload must have. `weights` has all shared tensors, and each other
    part one tensor for each shared parameter."""
    schedules: ClassVar[tuple[str, ...]] = ("sync", "async")
    """The schedules under which it has a meaning."""
    needs_server_rows: ClassVar[bool] = False
    """Whether it reads `server.examples()`, the rows that `data.server_fraction` holds back."""
    growth: ClassVar[Growth | None] = None
    """What `weights` holds of a network that grows: its `common` part or the `whole`, in any shapes
    within the learner's bounds. None refuses such learners. A subclass does not inherit this."""

    _server: Server | None = PrivateAttr(None)
    _last: dict[int, tuple[int, int]] = PrivateAttr(default_factory=dict)
    _position: int = PrivateAttr(0)
    _clients: dict[int, int] = PrivateAttr(default_factory=dict)

    def prepare(self, server: Server) -> Server:
        """Before each round's first download. It may change the state, and not the weights."""
        return server

    def send(self, server: Server, visit: Visit) -> Payload:
        """One client's download. A part that is the same object for many is encoded once."""
        return {WEIGHTS: server.weights}

    @abstractmethod
    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        """Take in one or more updates, which are finite, well-formed and in client order."""

    def fault(self, server: Server, payload: Payload) -> str | None:
        """What is wrong with the form of an upload, if anything."""
        for part in self.uploads:
            if part not in payload:
                return f"it has no '{part}'"
            expected = server.weights if part == WEIGHTS else server.parameters
            if found := _mismatch(payload[part], expected):
                return f"in its '{part}', {found}"
        return None

    def peers(self, server: Server, client: int) -> Sequence[int]:
        """For a `serverless` strategy, the clients to whom an upload goes."""
        return ()

    def flower_config(self) -> dict[str, float]:
        """What a plain Flower client needs to be told."""
        return {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """A message for every node. `config["position"]` may give the task, from 0."""
        records.ensure_identity()
        nodes = sorted(grid.get_node_ids())
        if self._server is None or server_round == 1:
            self._server, self._last, self._clients = Server({}, len(nodes)), {}, {}
        clients = [self._client(node) for node in nodes]
        self._server = replace(
            self._server,
            weights=records.to_tensors(arrays),
            clients=len(self._clients),
            round=server_round,
        )
        self._server = prepared(self, self._server)
        position = config.get("position", 0)
        self._position = position if isinstance(position, int) else 0
        told = {**config, **self.flower_config(), "server-round": server_round}
        messages = []
        for node, client in zip(nodes, clients, strict=True):
            was_on, seen = self._last.get(node, (-1, 0))
            visit = Visit(client, self._position, was_on != self._position, seen)
            content = records.to_records(self.send(self._server, visit))
            content["config"] = ConfigRecord(told)
            messages.append(Message(content, node, MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        server, updates, contents = self._server, [], []
        answered = [reply for reply in replies if reply.has_content() and _examples(reply.content)]
        for reply in sorted(answered, key=lambda reply: reply.metadata.src_node_id):
            node, payload = reply.metadata.src_node_id, records.to_payload(reply.content)
            server = server or Server(dense(payload, WEIGHTS), len(answered), round=server_round)
            fault = self.fault(server, payload)
            if fault or not all_finite([payload])[0]:
                _log.warning("Node %d's update is rejected: %s.", node, fault or "it is not finite")
                continue
            client, examples = self._client(node), _examples(reply.content)
            updates.append(Update(client, payload, examples, start=server.weights))
            contents.append(reply.content)
            self._last[node] = self._position, server_round
        if server is None or not updates:
            return None, None
        self._server = merged(self, server, sorted(updates, key=lambda update: update.client))
        return records.to_record(self._server.weights), _mean_metrics(contents)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        records.ensure_identity()
        told = ConfigRecord({**config, "server-round": server_round})
        return [
            Message(
                RecordDict({records.ARRAYS: arrays, "config": told}), node, MessageType.EVALUATE
            )
            for node in sorted(grid.get_node_ids())
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        contents = [r.content for r in replies if r.has_content() and _examples(r.content)]
        return _mean_metrics(contents) if contents else None

    def summary(self) -> None:
        _log.info("%r", self)

    def _client(self, node: int) -> int:
        """Flower's node ids are any numbers. Clients count from 0, in the order they are met."""
        return self._clients.setdefault(node, len(self._clients))


def prepared(strategy: Strategy, server: Server) -> Server:
    ready = returned(strategy.prepare(server), Server, strategy, "prepare")
    if ready.weights is not server.weights:
        raise RunError(
            f"the hook 'prepare' of '{strategy.kind}' changed the weights. Only 'merge' may."
        )
    return ready


def merged(strategy: Strategy, server: Server, updates: Sequence[Update]) -> Server:
    return returned(strategy.merge(server, updates), Server, strategy, "merge")


def _mismatch(part: Part, expected: Tensors) -> str | None:
    if part.keys() != expected.keys():
        return f"the tensors {sorted(part.keys() ^ expected.keys())} are missing or unknown"
    for name, wanted in expected.items():
        given = part[name]
        if not isinstance(given, Tensor) or given.shape != wanted.shape:
            return f"'{name}' has the shape {tuple(given.shape)}, not a dense {tuple(wanted.shape)}"
        if given.dtype != wanted.dtype:
            return f"'{name}' is {given.dtype}, not {wanted.dtype}"
    return None


def _metrics(content: RecordDict) -> dict[str, float]:
    return {
        name: value
        for record in content.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }


def _examples(content: RecordDict) -> int:
    return max(0, int(_metrics(content).get(EXAMPLES, 0)))


def _mean_metrics(contents: Sequence[RecordDict]) -> MetricRecord:
    """Each metric's mean by examples, over the replies that have it."""
    each = [_metrics(content) for content in contents]
    means = MetricRecord()
    for name in sorted({name for own in each for name in own} - {EXAMPLES}):
        having = [own for own in each if name in own]
        total = sum(own[EXAMPLES] for own in having)
        means[name] = sum(own[name] * own[EXAMPLES] for own in having) / total
    return means
