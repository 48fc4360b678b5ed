"""The link of a Flower app: a Grid that sends and receives in one call, or Flower's own loop."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any

from flwr.app import Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fedcl.data.naming import in_order
from fedcl.flower.plain import PlainClients
from fedcl.network.records import TTL_S, ensure_identity
from fedcl.sites import protocol
from fedcl.sites.protocol import Packet
from fedcl.sites.server.link import Answer, Link, NodeFailed, count_bytes, no_bytes, read_answer

_log = logging.getLogger("flwr")


@dataclass(frozen=True)
class _Letter:
    """A packet for a node. It has no message if the answer is made up here, for a plain client."""

    ticket: str
    node: int
    packet: Packet
    message: Message | None


class AppLink(Link):
    """Collects what the router sends, and delivers it when the router asks for answers.

    Flower's loop delivers a round's own messages, so that wrappers see them: `hand_out` gives them
    up, and `take_in` accepts the replies. A node that fails or is refused counts as gone until the
    next `look`, after which it is greeted anew.
    """

    name = "flower"

    def __init__(self, plain: PlainClients) -> None:
        ensure_identity()
        self.wire = no_bytes()
        self.plain = plain
        self.config: Mapping[str, Any] = {}
        """The user's keys, which go with every message."""
        self.problems: dict[int, str] = {}
        """By node, why it has been left out since the last `look`."""
        self.replies: dict[int, RecordDict] = {}
        """By node, the content of its reply to the last message that was handed out."""
        self._deliver: Callable[[list[Message]], Iterable[Message]] = lambda messages: ()
        self._nodes: set[int] = set()
        self._tickets = map(str, count())
        self._unsent: list[_Letter] = []
        self._handed_out: list[_Letter] = []
        self._answers: list[tuple[str, Packet | Exception]] = []

    def look(self, grid: Grid, timeout_s: float) -> None:
        """See which nodes are connected now. Those that come later wait for the next look."""
        self._deliver = partial(grid.send_and_receive, timeout=timeout_s)
        self._nodes = set(grid.get_node_ids())
        self.problems = {}

    @property
    def is_idle(self) -> bool:
        """Whether every packet has had its answer read."""
        return not (self._unsent or self._answers)

    def nodes(self) -> set[int]:
        return self._nodes - self.problems.keys()

    def send(self, batch: Sequence[tuple[int, Packet]]) -> list[str | None]:
        tickets: list[str | None] = []
        for node, packet in batch:
            ticket = next(self._tickets)
            tickets.append(ticket)
            if isinstance(packet.header, protocol.Refusal):
                self._leave_out(node, packet.header.reason)
            else:
                self._unsent.append(_Letter(ticket, node, packet, self._message(node, packet)))
        return tickets

    def receive(self, tickets: Collection[str]) -> Iterator[tuple[str, Answer]]:
        letters = self._unsent
        self._unsent = []
        # A plain client is scored only after a round, in Flower's loop.
        messages = [letter.message for letter in letters if self._goes_now(letter)]
        sent = [message for message in messages if message]
        self._read(letters, self._deliver(sent) if sent else ())
        answers = sorted(self._answers, key=_greeting_order)
        self._answers = []
        for ticket, answer in answers:
            yield ticket, partial(_given, answer)

    def pause(self, seconds: float) -> None:
        """Asking for answers waits for them, so there is nothing else to wait for."""

    def hand_out(self, kind: type[protocol.Header]) -> list[Message]:
        """The unsent messages of this kind, which the caller will deliver."""
        self._handed_out = [
            letter for letter in self._unsent if isinstance(letter.packet.header, kind)
        ]
        tickets = {letter.ticket for letter in self._handed_out}
        self._unsent = [letter for letter in self._unsent if letter.ticket not in tickets]
        return [letter.message for letter in self._handed_out if letter.message]

    def take_in(self, replies: Iterable[Message]) -> None:
        """The replies to the messages that were handed out. A node without one has failed."""
        by_node = self._read(self._handed_out, replies, handed_out=True)
        self.replies = {
            node: reply.content for node, reply in by_node.items() if reply.has_content()
        }
        self._handed_out = []

    def withdraw(self) -> None:
        """The messages that were handed out will get no reply, through no fault of their nodes."""
        self._answers += [
            (letter.ticket, Packet(protocol.Receipt())) for letter in self._handed_out
        ]
        self._handed_out = []

    def _goes_now(self, letter: _Letter) -> bool:
        is_score = isinstance(letter.packet.header, protocol.ScoreRequest)
        return letter.message is not None and not (is_score and letter.node in self.plain.nodes)

    def _message(self, node: int, packet: Packet) -> Message | None:
        content: RecordDict | None = packet.records(self.config)
        if node in self.plain.nodes:
            content = self.plain.request(packet, self.config)
        # `query` is left to the user's own handler, and a plain client survives an `evaluate`.
        trains = packet.message_type == MessageType.TRAIN
        message_type = MessageType.TRAIN if trains else MessageType.EVALUATE
        return None if content is None else Message(content, node, message_type, ttl=TTL_S)

    def _read(
        self, letters: list[_Letter], replies: Iterable[Message], handed_out: bool = False
    ) -> dict[int, Message]:
        by_node = _by_node(letters, replies)
        for letter in letters:
            reply = by_node.get(letter.node)
            purpose = letter.packet.message_type
            was_sent = letter.message is not None and (handed_out or self._goes_now(letter))
            if was_sent and letter.message:
                count_bytes(self.wire, letter.message, purpose, "down")
            if was_sent and reply:
                count_bytes(self.wire, reply, purpose, "up")
            self._answers.append((letter.ticket, self._answer(letter, reply, was_sent)))
        return by_node

    def _answer(self, letter: _Letter, reply: Message | None, was_sent: bool) -> Packet | Exception:
        try:
            if not was_sent:
                return self.plain.silent_answer(letter.packet)
            if reply is None:
                raise NodeFailed("it did not answer in time")
            if self.plain.answers(letter.node, letter.packet, reply):
                return self.plain.answer(letter.node, letter.packet, reply)
            packet = read_answer(reply)
        except (NodeFailed, ValueError) as error:
            self._leave_out(letter.node, str(error))
            return error
        if isinstance(packet.header, protocol.Refusal):
            self._leave_out(letter.node, packet.header.reason)
        return packet

    def _leave_out(self, node: int, reason: str) -> None:
        if node in self._nodes and node not in self.problems:
            self.problems[node] = reason[:1000].rstrip(".")
            _log.warning("Node %s is left out: %s.", node, self.problems[node])
        self.plain.nodes.discard(node)


def _by_node(letters: list[_Letter], replies: Iterable[Message]) -> dict[int, Message]:
    """Each node's reply. An error about a node that is gone comes from the SuperLink instead."""
    asked = {
        letter.message.metadata.message_id: letter.node
        for letter in letters
        if letter.message and letter.message.metadata.message_id
    }
    return {
        asked.get(reply.metadata.reply_to_message_id, reply.metadata.src_node_id): reply
        for reply in replies
    }


def _greeting_order(answer: tuple[str, Packet | Exception]) -> tuple[Any, ...]:
    """Nodes that come together are numbered by their names, and plain clients after the others."""
    packet = answer[1]
    if isinstance(packet, Packet) and isinstance(packet.header, protocol.DataSummary):
        return 1, not packet.header.scenario, in_order(packet.header.client)
    return (0,)


def _given(answer: Packet | Exception) -> Packet:
    if isinstance(answer, Exception):
        raise answer
    return answer
