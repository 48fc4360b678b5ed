"""Plain Flower clients, which take a whole `state_dict` and reply with another."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fedcl.client.messages import Reply
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors
from fedcl.flower.handshake import NAMELESS
from fedcl.methods import BaseStrategy, Layout
from fedcl.methods.growth import overlay
from fedcl.network import WEIGHTS
from fedcl.network.records import ARRAYS, CONFIG, EXAMPLES, to_record, to_tensors
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites import protocol
from fedcl.sites.protocol import Packet
from fedcl.sites.server.link import NodeFailed


def only_weights_travel(strategy: BaseStrategy) -> bool:
    """Whether a client that knows nothing of the strategy can take its downloads and reply."""
    strategy_type = type(strategy)
    same = (
        strategy_type.receive is BaseStrategy.receive and strategy_type.reply is BaseStrategy.reply
    )
    return same and strategy.uploads == (WEIGHTS,)


class PlainClients:
    """Translates between packets and plain clients, so that the coordinator sees only sites."""

    def __init__(self) -> None:
        self.nodes: set[int] = set()
        self.resolved: ResolvedScenario | None = None
        """The run's present plan, once it has one."""
        self._whole: tuple[ArrayRecord, ArrayRecord] | None = None
        """The last model that was completed to a `state_dict`, since all clients are sent it."""

    def request(self, packet: Packet, config: Mapping[str, Any]) -> RecordDict | None:
        """What a plain client is sent for this packet. None if it could make nothing of it."""
        if not isinstance(packet.header, protocol.TrainRequest | protocol.ScoreRequest):
            return None
        if packet.parts.keys() != {WEIGHTS}:
            raise RunError("the strategy sends more than weights. Use client_app.")
        assert self.resolved is not None
        record = packet.parts[WEIGHTS]
        if self._whole is None or self._whole[0] is not record:
            self._whole = record, to_record(state_dict(self.resolved.layout, to_tensors(record)))
        return RecordDict({ARRAYS: self._whole[1], CONFIG: ConfigRecord(dict(config))})

    def answers(self, node: int, asked: Packet, reply: Message) -> bool:
        """Whether this is a plain client's reply. Such a client may fail on its greeting."""
        if isinstance(asked.header, protocol.JoinRequest):
            return asked.header.agreement is None and not protocol.is_packet(reply)
        return node in self.nodes

    def answer(self, node: int, asked: Packet, reply: Message) -> Packet:
        """A plain client's reply as a site's. It raises as an `Answer` does."""
        if isinstance(asked.header, protocol.JoinRequest):
            self.nodes.add(node)
            error = reply.error.reason if reply.has_error() else None
            greeting = protocol.DataSummary(
                client=f"{NAMELESS}{node}",
                fingerprint="plain",
                scenario={},
                process=str(node),
                summary={"error": error},
            )
            return Packet(greeting)
        if isinstance(asked.header, protocol.ScoreRequest):
            return self.silent_answer(asked)  # Its own metrics are averaged beside fedcl's.
        if reply.has_error():
            raise NodeFailed(f"it failed: {reply.error.reason or reply.error.code}")
        return self._upload(reply.content)

    def silent_answer(self, asked: Packet) -> Packet:
        """The answer to a request that a plain client is not sent."""
        if isinstance(asked.header, protocol.ScoreRequest):
            return Packet(protocol.ScoreReply(scores=()))
        return Packet(protocol.Receipt())

    def _upload(self, content: RecordDict) -> Packet:
        assert self.resolved is not None
        records = list(content.array_records.values())
        if len(records) != 1:
            raise ValueError(f"it has {len(records)} ArrayRecords, not one")
        examples = _figures(content).get(EXAMPLES, -1)
        if not 0 <= examples < 1 << 48:
            raise ValueError(f"it has no '{EXAMPLES}' among its metrics")
        # It also returns the tensors that are frozen or tied, which are not merged.
        unmerged = set(self.resolved.layout.saved) - set(self.resolved.shared)
        arrays = {name: array for name, array in records[0].items() if name not in unmerged}
        reply = Reply({}, examples=int(examples), trained=0, loss=0.0, skipped=0)
        return Packet(protocol.TrainReply(reply=reply), {WEIGHTS: ArrayRecord(arrays)})


def state_dict(layout: Layout, weights: Tensors) -> Tensors:
    """The shared `weights`, completed to a `state_dict` that the user's model can load."""
    whole = layout.state_dict(weights)
    first = layout.state_dict({})
    return {name: overlay(first[name], whole[name].to(layout.device)) for name in layout.saved}


def mean_metrics(contents: Sequence[RecordDict]) -> MetricRecord:
    """Each metric's mean by examples, over the replies that have it."""
    each = [
        figures for figures in map(_figures, contents) if 0 < figures.get(EXAMPLES, 0) < math.inf
    ]
    means = MetricRecord()
    for name in sorted({name for figures in each for name in figures} - {EXAMPLES}):
        having = [figures for figures in each if name in figures]
        total = sum(figures[EXAMPLES] for figures in having)
        means[name] = sum(figures[name] * figures[EXAMPLES] for figures in having) / total
    return means


def _figures(content: RecordDict) -> dict[str, float]:
    return {
        name: value
        for record in content.metric_records.values()
        for name, value in record.items()
        if not isinstance(value, list)
    }
