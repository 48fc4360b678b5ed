"""Turns a grid's nodes, which come and go, into clients to whom letters can be sent."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, MessageType
from flwr.common.serde import message_to_proto

from fedcl.flower.records import ensure_identity
from fedcl.runtimes.remote.connection import Gate, Transport
from fedcl.runtimes.remote.protocol import JoinReply, Packet, Refusal, refusal

ATTEMPTS = 5
"""How often one letter is sent. A site may crash on it each time that it comes back."""
POLL_S = 0.2
REGREET_S = 5.0
"""How long a node that reported an error is left alone."""
GRACE_S = 3.0
"""How long a round may still take once the user has asked to stop."""

_PURPOSES = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluation"}
WIRE = tuple(f"{p}_{way}_bytes" for p in (*_PURPOSES.values(), "control") for way in ("up", "down"))


@dataclass(eq=False)
class Request:
    client: int
    packet: Packet
    read: Callable[[Packet], Any]
    """Makes the result of an answer. A ValueError turns the site away."""
    result: Any = None
    ended_at: float | None = None
    """By `time.monotonic`. An errand that ends with no result is lost."""
    attempts: int = 0


@dataclass(frozen=True)
class _Sent:
    node: int
    packet: Packet
    request: Request | None = None


class NodeRouter:
    """A node is sent one letter at a time. What it leaves unanswered goes to its successor."""

    def __init__(
        self, transport: Transport, gate: Gate, timeout_s: float, note: Callable[[str], None]
    ) -> None:
        ensure_identity()
        self.transport, self.gate, self.timeout_s, self.note = transport, gate, timeout_s, note
        self.absent: set[int] = set()
        """The clients that are no longer waited for, until they come back."""
        self.wire: Counter[str] = Counter(dict.fromkeys(WIRE, 0))
        self._nodes: dict[int, int] = {}
        self._greet_at: dict[int, float] = {}
        self._away_since: dict[int, float] = {}
        self._errands: defaultdict[int, list[Request]] = defaultdict(list)
        self._sent: dict[str, _Sent] = {}
        self._released: set[int] = set()
        self._stop_at = math.inf

    @property
    def present(self) -> set[int]:
        return set(self._nodes)

    @property
    def busy(self) -> set[int]:
        """The clients that have an errand to answer."""
        waiting = {client for client, requests in self._errands.items() if requests}
        return waiting | {sent.request.client for sent in self._sent.values() if sent.request}

    def post(self, request: Request) -> None:
        if request.client in self.absent:
            request.ended_at = time.monotonic()
        else:
            self._errands[request.client].append(request)

    def withdraw(self, request: Request) -> None:
        if request in self._errands[request.client]:
            self._errands[request.client].remove(request)

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        until = time.monotonic() + seconds
        while True:
            self.poll()
            now = time.monotonic()
            if done() or now >= until:
                return
            if now >= self._stop_at:
                raise KeyboardInterrupt
            self.transport.pause(min(POLL_S, until - now))

    def hurry(self) -> None:
        self._stop_at = time.monotonic() + GRACE_S

    def give_up(self, client: int) -> None:
        """Lose this client's errands, and send it nothing until it joins again."""
        self.absent.add(client)
        self._away_since.pop(client, None)
        for request in self._errands.pop(client, ()):
            request.ended_at = time.monotonic()

    def release(self, client: int) -> None:
        """This client is expected to hang up."""
        self._released.add(client)

    def turn_away(self, client: int, reason: str) -> None:
        self._refuse(self._nodes[client], self.label([client]), reason)

    def label(self, clients: Iterable[int]) -> str:
        names = [str(self.gate.names[client]) for client in sorted(clients)]
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        return f"client{'s' * (len(names) != 1)} {', '.join(names[:10])}{more}"

    def poll(self) -> None:
        # Nodes are listed first, so that a site's last reply is read before it counts as gone.
        online = set(self.transport.grid.get_node_ids())
        for reply in self.transport.grid.pull_messages(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                self._count(reply, sent.packet, "up")
                self._receive(sent, reply)
        for node in self._greet_at.keys() - online:
            self._disconnect(node)
            del self._greet_at[node]
        now = time.monotonic()
        for client, since in list(self._away_since.items()):
            if now - since >= self.timeout_s:
                self.note(f"No longer waiting for {self.label([client])}.")
                self.give_up(client)
        due = [node for node in sorted(online) if self._greet_at.get(node, now) <= now]
        self._greet_at |= dict.fromkeys(due, math.inf)
        greeting = Packet(self.gate.greeting)
        self._send([*(_Sent(node, greeting) for node in due), *self._next_errands()])

    def _next_errands(self) -> Iterable[_Sent]:
        busy = {sent.node for sent in self._sent.values()}
        for client, node in self._nodes.items():
            if node not in busy and self._errands[client]:
                request = self._errands[client][0]
                request.attempts += 1
                if request.attempts <= ATTEMPTS:
                    yield _Sent(node, request.packet, request)
                else:
                    self.note(f"A message to {self.label([client])} failed {ATTEMPTS} times.")
                    self._end(request, None)

    def _send(self, batch: list[_Sent]) -> None:
        messages = [Message(s.packet.records(), s.node, s.packet.message_type) for s in batch]
        names = list(self.transport.grid.push_messages(messages)) if batch else []
        for place, (sent, message) in enumerate(zip(batch, messages, strict=True)):
            if place < len(names) and names[place]:
                self._sent[names[place]] = sent
                self._count(message, sent.packet, "down")
            else:
                self._retry_later(sent.node, "the message was not accepted")

    def _count(self, message: Message, asked: Packet, way: str) -> None:
        purpose = _PURPOSES.get(asked.message_type, "control")
        self.wire[f"{purpose}_{way}_bytes"] += message_to_proto(message).ByteSize()

    def _receive(self, sent: _Sent, reply: Message) -> None:
        node, request = sent.node, sent.request
        if isinstance(sent.packet.header, Refusal):
            return
        if reply.has_error():
            self._retry_later(node, reply.error.reason or f"error {reply.error.code}")
            return
        certified = self.transport.certified_name(node) if self.transport.certified_name else None
        who = f"client {certified}" if certified else f"node {node}"
        who = self.label([request.client]) if request else who
        try:
            answer = Packet.read(reply)
            if isinstance(answer.header, Refusal):
                self.note(f"The site of {who} cannot take part: {answer.header.reason}")
                self._drop(node)
            elif request is None:
                self._admit(node, answer, certified)
            elif request in self._errands[request.client]:
                self._end(request, request.read(answer))
        except ValueError as error:
            self._refuse(node, who, f"its reply is malformed: {error}" if request else str(error))

    def _admit(self, node: int, answer: Packet, certified: str | None) -> None:
        hello = answer.header
        if not isinstance(hello, JoinReply):
            raise ValueError("it did not answer the greeting")
        if self.transport.certified_name and certified != hello.client:
            if certified is None:
                return
            raise ValueError(
                f"it joined as client {hello.client} with the certificate of client {certified}"
            )
        client = self.gate.admit(hello)
        if client in self._nodes:  # most often, what is left of a link that was cut
            old = self._nodes.pop(client)
            self._disconnect(old)
            self._send([_Sent(old, refusal("another site has joined under its id"))])
        self._nodes[client] = node
        self.absent.discard(client)
        self._away_since.pop(client, None)
        self.note(f"Client {hello.client} {self.gate.arrival}.")

    def _end(self, request: Request, result: Any) -> None:
        request.result, request.ended_at = result, time.monotonic()
        self.withdraw(request)

    def _refuse(self, node: int, who: str, reason: str) -> None:
        self.note(f"The site of {who} is turned away: {reason}.")
        self._drop(node)
        self._send([_Sent(node, refusal(reason))])

    def _retry_later(self, node: int, reason: str) -> None:
        self.note(f"Node {node} failed: {reason[:1000]}")
        self._disconnect(node)
        self._greet_at[node] = time.monotonic() + REGREET_S

    def _drop(self, node: int) -> None:
        if (client := self._unplug(node)) is not None:
            self.give_up(client)

    def _disconnect(self, node: int) -> None:
        client = self._unplug(node)
        if client is not None and client not in self._released:
            self._away_since[client] = time.monotonic()
            self.note(f"Waiting {self.timeout_s:g} s for {self.label([client])}, who is cut off.")

    def _unplug(self, node: int) -> int | None:
        """Forget a node. Returns the client that it was, if any."""
        self._sent = {name: sent for name, sent in self._sent.items() if sent.node != node}
        client = next((client for client, own in self._nodes.items() if own == node), None)
        if client is not None:
            del self._nodes[client]
        return client
