"""What carries a server's packets to its nodes, and their answers back."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Protocol

from flwr.app import Message, MessageType
from flwr.common.serde import message_to_proto
from flwr.serverapp import Grid

from fedcl.network.records import TTL_S, ensure_identity
from fedcl.sites.protocol import Packet

_PURPOSES = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluation"}
WIRE = tuple(
    f"{purpose}_{way}_bytes"
    for purpose in (*_PURPOSES.values(), "control")
    for way in ("up", "down")
)

Answer = Callable[[], Packet]
"""Reads a node's answer. Raises NodeFailed if there is none, and ValueError if it is malformed."""


class NodeFailed(Exception):
    """A node has not answered, for a reason that may pass."""


class Link(Protocol):
    """Carries packets. A node is one connection, and may be gone at any moment."""

    name: str
    wire: Counter[str]
    """The bytes that have travelled, by the keys in `WIRE`."""
    certifies: bool = False
    """Whether nodes prove their names. If not, a node is taken at its word."""

    def nodes(self) -> set[int]:
        """The nodes that are connected."""

    def send(self, batch: Sequence[tuple[int, Packet]]) -> list[str | None]:
        """Send each packet to its node. Returns a ticket for each that was accepted."""

    def receive(self, tickets: Collection[str]) -> Iterator[tuple[str, Answer]]:
        """The answers that have come for some of these tickets."""

    def pause(self, seconds: float) -> None:
        """Wait at most so long for something to happen."""
        time.sleep(seconds)

    def certified_name(self, node: int) -> str | None:
        """The client name in a node's certificate. None if it has none, or is gone."""
        return None

    def why_closed(self, node: int) -> str | None:
        """The reason for which the link itself has turned a node away, if it has."""
        return None

    def limit_replies(self, size: int) -> None:
        """Refuse, unread, any answer of more bytes than this, where the link can."""
        return


class GridLink(Link):
    """A Flower Grid whose messages are pushed and pulled."""

    def __init__(self, name: str, grid: Grid) -> None:
        ensure_identity()
        self.name = name
        self.wire = no_bytes()
        self._grid = grid
        self._message_types: dict[str, str] = {}

    def nodes(self) -> set[int]:
        return set(self._grid.get_node_ids())

    def send(self, batch: Sequence[tuple[int, Packet]]) -> list[str | None]:
        messages = [
            Message(packet.records(), node, packet.message_type, ttl=TTL_S)
            for node, packet in batch
        ]
        tickets = [ticket or None for ticket in self._grid.push_messages(messages)]
        for ticket, message in zip(tickets, messages, strict=False):
            if ticket:
                self._message_types[ticket] = message.metadata.message_type
                count_bytes(self.wire, message, message.metadata.message_type, "down")
        return tickets + [None] * (len(batch) - len(tickets))

    def receive(self, tickets: Collection[str]) -> Iterator[tuple[str, Answer]]:
        awaited = {ticket: self._message_types[ticket] for ticket in tickets}
        self._message_types = awaited
        for reply in self._grid.pull_messages(list(tickets)):
            if (ticket := reply.metadata.reply_to_message_id) in awaited:
                count_bytes(self.wire, reply, awaited[ticket], "up")
                yield ticket, partial(read_answer, reply)


def no_bytes() -> Counter[str]:
    """A link's `wire` before anything has travelled."""
    return Counter(dict.fromkeys(WIRE, 0))


def count_bytes(wire: Counter[str], message: Message, message_type: str, way: str) -> None:
    """Enter a request of this type, or its answer, in a link's `wire`."""
    purpose = _PURPOSES.get(message_type, "control")
    wire[f"{purpose}_{way}_bytes"] += message_to_proto(message).ByteSize()


def read_answer(reply: Message) -> Packet:
    """The packet in a node's reply. It raises as an `Answer` does."""
    if reply.has_error():
        raise NodeFailed(reply.error.reason or f"error {reply.error.code}")
    return Packet.read(reply)
