"""Sends requests to clients through a Flower Grid, whose nodes come and go."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from flwr.app import Message, MessageType
from flwr.common.serde import message_to_proto
from flwr.serverapp import Grid

from fedcl.runtimes.remote.protocol import JoinReply, JoinRequest, Packet, Refusal, refusal
from fedcl.runtimes.remote.records import ensure_identity

ATTEMPTS = 5
"""How often one request is sent at most. It may crash a site each time that the site is back."""
POLL_S = 0.2
REJOIN_S = 5.0
"""How long after an error a node is asked to join again."""
GRACE_S = 3.0
"""How long a round may still take once the user has asked to stop."""

_PURPOSES = {MessageType.TRAIN: "training", MessageType.EVALUATE: "evaluation"}
WIRE = tuple(f"{p}_{way}_bytes" for p in (*_PURPOSES.values(), "control") for way in ("up", "down"))


@dataclass(frozen=True)
class Transport:
    """A Flower Grid, with the extras that some transports offer."""

    name: str
    grid: Grid
    pause: Callable[[float], None] = time.sleep
    certified_name: Callable[[int], str | None] | None = None
    """Gives the client name in a node's certificate, or None once the node is gone. If the
    transport has no certificates, a node is taken at its word."""


class JoinPolicy(Protocol):
    """Decides which sites may join, and which client each of them is."""

    join_request: JoinRequest
    arrival: str
    """What the log says of a client that was admitted."""

    @property
    def names(self) -> Sequence[int | str]:
        """The clients' names, by client number."""

    def admit(self, reply: JoinReply, /) -> int:
        """The number of the client that replied. Raises ValueError with a reason to turn it
        away."""


@dataclass(eq=False)
class Request:
    """A packet on its way to a client, and later the outcome."""

    client: int
    packet: Packet
    read: Callable[[Packet], Any]
    """Turns the reply into `result`. If it raises ValueError, the site is turned away."""
    result: Any = None
    ended_at: float | None = None
    """When it ended, by `time.monotonic`. A request that ends with no result is lost."""
    attempts: int = 0


@dataclass(frozen=True)
class _Sent:
    """A packet that a node has yet to answer."""

    node: int
    packet: Packet
    request: Request | None = None


class NodeRouter:
    """Keeps track of which node is which client, and delivers requests to them.

    A node is sent one request at a time. If a site reconnects as a new node, its unanswered request
    is sent again. Nothing happens between calls of `poll` or `wait`.
    """

    def __init__(
        self,
        transport: Transport,
        policy: JoinPolicy,
        timeout_s: float,
        note: Callable[[str], None],
    ) -> None:
        ensure_identity()
        self.transport, self.policy, self.timeout_s, self.note = transport, policy, timeout_s, note
        self.absent: set[int] = set()
        """The clients that are no longer waited for, until they come back."""
        self.wire: Counter[str] = Counter(dict.fromkeys(WIRE, 0))
        self._nodes: dict[int, int] = {}
        self._join_at: dict[int, float] = {}
        self._away_since: dict[int, float] = {}
        self._requests: defaultdict[int, list[Request]] = defaultdict(list)
        self._sent: dict[str, _Sent] = {}
        self._released: set[int] = set()
        self._stop_at = math.inf

    @property
    def present(self) -> set[int]:
        """The clients that have joined and are connected."""
        return set(self._nodes)

    @property
    def busy(self) -> set[int]:
        """The clients that have a request to answer."""
        waiting = {client for client, requests in self._requests.items() if requests}
        return waiting | {sent.request.client for sent in self._sent.values() if sent.request}

    def post(self, request: Request) -> None:
        """Queue a request. One for an absent client is lost at once."""
        if request.client in self.absent:
            request.ended_at = time.monotonic()
        else:
            self._requests[request.client].append(request)

    def withdraw(self, request: Request) -> None:
        """Take a request out of the queue. A late reply to it is ignored."""
        if request in self._requests[request.client]:
            self._requests[request.client].remove(request)

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        """Exchange messages until `done()` is true or `seconds` have passed."""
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
        """Make `wait` raise KeyboardInterrupt once `GRACE_S` has passed."""
        self._stop_at = time.monotonic() + GRACE_S

    def give_up(self, client: int) -> None:
        """End this client's requests as lost, and send it nothing until it joins again."""
        self.absent.add(client)
        self._away_since.pop(client, None)
        for request in self._requests.pop(client, ()):
            request.ended_at = time.monotonic()

    def release(self, client: int) -> None:
        """Expect this client to disconnect, and do not wait for it to come back."""
        self._released.add(client)

    def turn_away(self, client: int, reason: str) -> None:
        """Send a refusal to a client that has joined, and go on without it."""
        self._refuse(self._nodes[client], self.label([client]), reason)

    def label(self, clients: Iterable[int]) -> str:
        """These clients' names for a message to the user, such as `clients 0, 3`."""
        names = [str(self.policy.names[client]) for client in sorted(clients)]
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        return f"client{'s' * (len(names) != 1)} {', '.join(names[:10])}{more}"

    def poll(self) -> None:
        """Read replies, notice nodes that came or went, and send what is due."""
        # Nodes are listed first, so that a site's last reply is read before it counts as gone.
        online = set(self.transport.grid.get_node_ids())
        for reply in self.transport.grid.pull_messages(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                self._count(reply, sent.packet, "up")
                self._receive(sent, reply)
        for node in self._join_at.keys() - online:
            self._disconnect(node)
            del self._join_at[node]
        now = time.monotonic()
        for client, since in list(self._away_since.items()):
            if now - since >= self.timeout_s:
                self.note(f"No longer waiting for {self.label([client])}.")
                self.give_up(client)
        due = [node for node in sorted(online) if self._join_at.get(node, now) <= now]
        self._join_at |= dict.fromkeys(due, math.inf)
        join = Packet(self.policy.join_request)
        self._send([*(_Sent(node, join) for node in due), *self._next_requests()])

    def _next_requests(self) -> Iterable[_Sent]:
        busy = {sent.node for sent in self._sent.values()}
        for client, node in self._nodes.items():
            if node not in busy and self._requests[client]:
                request = self._requests[client][0]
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
            elif request in self._requests[request.client]:
                self._end(request, request.read(answer))
        except ValueError as error:
            self._refuse(node, who, f"its reply is malformed: {error}" if request else str(error))

    def _admit(self, node: int, answer: Packet, certified: str | None) -> None:
        reply = answer.expect(JoinReply)
        if self.transport.certified_name and certified != reply.client:
            if certified is None:
                return
            raise ValueError(
                f"it joined as client {reply.client} with the certificate of client {certified}"
            )
        client = self.policy.admit(reply)
        if client in self._nodes:  # most often, what is left of a link that was cut
            old = self._nodes.pop(client)
            self._disconnect(old)
            self._send([_Sent(old, refusal("another site has joined under its id"))])
        self._nodes[client] = node
        self.absent.discard(client)
        self._away_since.pop(client, None)
        self.note(f"Client {reply.client} {self.policy.arrival}.")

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
        self._join_at[node] = time.monotonic() + REJOIN_S

    def _drop(self, node: int) -> None:
        if (client := self._forget(node)) is not None:
            self.give_up(client)

    def _disconnect(self, node: int) -> None:
        client = self._forget(node)
        if client is not None and client not in self._released:
            self._away_since[client] = time.monotonic()
            self.note(f"Waiting {self.timeout_s:g} s for {self.label([client])}, who is cut off.")

    def _forget(self, node: int) -> int | None:
        """Forget a node. Returns the client that it was, if any."""
        self._sent = {name: sent for name, sent in self._sent.items() if sent.node != node}
        client = next((client for client, own in self._nodes.items() if own == node), None)
        if client is not None:
            del self._nodes[client]
        return client
