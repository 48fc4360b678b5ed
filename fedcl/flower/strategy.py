"""The server half of the adapter: Flower's `Strategy` interface, on top of a strategy's hooks."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from pydantic import PrivateAttr

from fedcl.core.tensors import all_finite
from fedcl.flower import records
from fedcl.methods import BaseStrategy, Server, Update, Visit
from fedcl.methods.aggregation import Aggregator, prepared
from fedcl.network import WEIGHTS, dense

EXAMPLES = "num-examples"
_log = logging.getLogger("fedcl")


class Strategy(BaseStrategy, FlowerStrategy):
    """The base class of every strategy. `BaseStrategy` has the hooks to write.

    The methods here make it a Flower strategy too, for use in any `ServerApp`.
    """

    _server: Server | None = PrivateAttr(None)
    _last: dict[int, tuple[int, int]] = PrivateAttr(default_factory=dict)
    _position: int = PrivateAttr(0)
    _clients: dict[int, int] = PrivateAttr(default_factory=dict)

    def flower_config(self) -> dict[str, float]:
        """The settings that a plain Flower client needs in order to follow this strategy."""
        return {}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Build a training message for every node. `config["position"]` may give the task, from
        0."""
        records.ensure_identity()
        nodes = sorted(grid.get_node_ids())
        if self._server is None or server_round == 1:
            self._server, self._last, self._clients = Server({}, len(nodes)), {}, {}
        clients = [self._client(node) for node in nodes]
        weights, count = records.to_tensors(arrays), len(self._clients)
        server = replace(self._server, weights=weights, clients=count, round=server_round)
        self._server = prepared(self, server)
        position = config.get("position", 0)
        self._position = position if isinstance(position, int) else 0
        settings = {**config, **self.flower_config(), "server-round": server_round}
        messages = []
        for node, client in zip(nodes, clients, strict=True):
            was_on, seen = self._last.get(node, (-1, 0))
            visit = Visit(client, self._position, was_on != self._position, seen)
            content = records.to_records(self.send(self._server, visit))
            content["config"] = ConfigRecord(settings)
            messages.append(Message(content, node, MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Merge the valid replies. Returns the new weights and the mean metrics, or two Nones."""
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
        aggregator = Aggregator(self, server)
        for update in updates:
            aggregator.add(update, lowest_awaited=0)
        self._server = aggregator.merged()
        return records.to_record(self._server.weights), _mean_metrics(contents)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Build a message for every node that asks it to evaluate `arrays`."""
        records.ensure_identity()
        config = ConfigRecord({**config, "server-round": server_round})
        content: dict[str, Any] = {records.ARRAYS: arrays, "config": config}
        nodes = sorted(grid.get_node_ids())
        return [Message(RecordDict(content), node, MessageType.EVALUATE) for node in nodes]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """Average the replies' metrics, weighted by their examples."""
        contents = [r.content for r in replies if r.has_content() and _examples(r.content)]
        return _mean_metrics(contents) if contents else None

    def summary(self) -> None:
        """Log the strategy and its options."""
        _log.info("%r", self)

    def _client(self, node: int) -> int:
        """Flower's node ids are any numbers. Clients count from 0, in the order they are met."""
        return self._clients.setdefault(node, len(self._clients))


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
