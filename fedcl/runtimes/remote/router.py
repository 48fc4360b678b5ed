"""Sends requests to clients through a Flower Grid, whose nodes come and go."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from flwr.app import Message, MessageType
from flwr.common.serde import message_to_proto
from flwr.serverapp import Grid

from fedcl.runtimes.remote.monitor import Monitor, SiteState
from fedcl.runtimes.remote.pace import Pace
from fedcl.runtimes.remote.protocol import JoinReply, JoinRequest, Packet, Ping, Refusal, refusal
from fedcl.runtimes.remote.records import TTL_S, ensure_identity
from fedcl.server.runtime import RoundInterrupted

ATTEMPTS = 5
"""How often one request is sent at most. It may crash a site each time that the site is back."""
POLL_S = 0.2
REJOIN_S = 5.0
"""How long after an error a node is asked to join again."""
GRACE_S = 3.0
"""How long a round may still take once the user has asked to stop."""
SLOW, STUCK = 3, 10
"""At these multiples of its usual time a site is named, and is left out."""
LEAST_SLOW_S, LEAST_STUCK_S = 2.0, 5.0
UNKNOWN_SLOW_S = 30.0
"""When a site is named if no site has ever answered such a request."""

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
    why_closed: Callable[[int], str | None] = lambda node: None
    """Gives the reason for which the transport itself has turned a node away, if it has."""
    limit_replies: Callable[[int], None] = lambda size: None
    """Has the transport refuse, unread, any reply of more bytes than this."""


class JoinPolicy(Protocol):
    """Decides which sites may join, and which client each of them is."""

    join_request: JoinRequest
    arrival: str
    """What the log says of a client that was admitted."""

    @property
    def names(self) -> Sequence[int | str]:
        """The clients' names, by client number."""

    def check(self, reply: JoinReply, /) -> None:
        """Raise ValueError with a reason to turn a site away, and remember nothing of it."""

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
    rows: int = 1
    """How many rows the site has to go through, which says how long it may take."""
    result: Any = None
    ended_at: float | None = None
    """When it ended, by `time.monotonic`. A request that ends with no result is lost."""
    attempts: int = 0


@dataclass
class _Sent:
    """A packet that a node has yet to answer."""

    node: int
    packet: Packet
    request: Request | None = None
    at: float = field(default_factory=time.monotonic)
    named: bool = False
    """Whether the log has said that the answer is overdue."""
    certified: str | None = None
    """The name in the node's certificate. The node may be gone by the time its reply is read."""


class NodeRouter:
    """Keeps track of which node is which client, and delivers requests to them.

    A node is sent one request at a time. If a site reconnects as a new node, its unanswered request
    is sent again. Nothing happens between calls of `poll` or `wait`.
    """

    def __init__(
        self, transport: Transport, policy: JoinPolicy, timeout_s: float, monitor: Monitor
    ) -> None:
        ensure_identity()
        self.transport, self.policy, self.timeout_s = transport, policy, timeout_s
        self.monitor, self.note = monitor, monitor.note
        self.absent: set[int] = set()
        """The clients that are no longer waited for, until they come back."""
        self.stopped: set[int] = set()
        """The clients whose sites have said that they cannot take part, until they come back."""
        self.awaited: Callable[[], Iterable[int]] | None = None
        """While no round can be played, gives the clients that are waited for."""
        self.wire: Counter[str] = Counter(dict.fromkeys(WIRE, 0))
        self._nodes: dict[int, int] = {}
        self._joined: dict[str, tuple[int, str]] = {}
        """By name, each admitted site's client number and process."""
        self._rivals: dict[int, JoinReply] = {}
        """By node, processes that want to be a client that another process is."""
        self._just_admitted: set[int] = set()
        self._join_at: dict[int, float] = {}
        self._away_since: dict[int, float] = {}
        self._requests: defaultdict[int, list[Request]] = defaultdict(list)
        self._sent: dict[str, _Sent] = {}
        self._released: set[int] = set()
        self._pace, self._stop_at = Pace(), math.inf

    @property
    def present(self) -> set[int]:
        """The clients that have joined, are connected, and are not stuck."""
        return self._nodes.keys() - self.absent

    @property
    def retired(self) -> set[int]:
        """The clients that the operator has retired."""
        names = self.monitor.retired
        return {
            c for c, name in enumerate(self.policy.names if names else ()) if str(name) in names
        }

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
                raise RoundInterrupted
            if not self._just_admitted:
                self.transport.pause(min(POLL_S, until - now))

    def hurry(self) -> None:
        """Make `wait` raise RoundInterrupted once `GRACE_S` has passed."""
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
        self._refuse(self._nodes[client], str(self.policy.names[client]), reason)

    def label(self, clients: Iterable[int]) -> str:
        """These clients' names for a message to the user, such as `clients 0, 3`."""
        names = [str(self.policy.names[client]) for client in sorted(clients)]
        more = f" and {len(names) - 10} more" if len(names) > 10 else ""
        return f"client{'s' * (len(names) != 1)} {', '.join(names[:10])}{more}"

    def poll(self) -> None:
        """Read replies, notice nodes that came, went or are stuck, and send what is due."""
        self._just_admitted.clear()
        # Nodes are listed first, so that a site's last reply is read before it counts as gone.
        online = set(self.transport.grid.get_node_ids())
        for reply in self.transport.grid.pull_messages(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                self._count(reply, sent.packet, "up")
                self._receive(sent, reply)
        for node in self._join_at.keys() - online:
            client, reason = self._client(node), self.transport.why_closed(node)
            if reason and client is not None:
                self.turn_away(client, reason)
            self._disconnect(node)
            del self._join_at[node]
        now = time.monotonic()
        self._leave_out_the_overdue(now)
        for node, rival in list(self._rivals.items()):
            if self._joined[rival.client][0] not in self.present:
                self._admit(node, self._rivals.pop(node))
        if self.monitor.due:
            self.publish()
        due = [node for node in sorted(online) if self._join_at.get(node, now) <= now]
        self._join_at |= dict.fromkeys(due, math.inf)
        join = Packet(self.policy.join_request)
        self._send([*(_Sent(node, join) for node in due), *self._next_requests()])

    def publish(self) -> None:
        """Bring the status up to date, and obey any new retirement."""
        names, busy = [str(name) for name in self.policy.names], self.busy - self.absent
        groups: dict[SiteState, Iterable[int]] = {
            "connected": self.present, "working": busy, "cut off": self._away_since,
            "retired": self.retired,
        }  # fmt: skip
        states: dict[str, SiteState] = dict.fromkeys(names, "absent")
        states |= {names[client]: state for state, group in groups.items() for client in group}
        awaited = sorted(self.awaited() if self.awaited else busy)
        self.monitor.refresh(states, [names[client] for client in awaited], bool(self.awaited))
        for client in self.retired:
            if client in self._nodes:
                self.turn_away(client, "it has been retired")
            self.give_up(client)

    def _leave_out_the_overdue(self, now: float) -> None:
        for client, since in list(self._away_since.items()):
            if now - since >= self.timeout_s:
                name = self.policy.names[client]
                self.monitor.record("left_out", name, f"No longer waiting for client {name}.")
                self.give_up(client)
        for sent in self._sent.values():
            if now - sent.at > LEAST_SLOW_S and (own := self._client(sent.node)) in self.present:
                self._check_pace(sent, own, now - sent.at)

    def _check_pace(self, sent: _Sent, client: int, waited_s: float) -> None:
        name, usual_s = self.policy.names[client], 0.0
        if sent.request:
            known = self._pace.usual_s(sent.packet.header.kind, client, sent.request.rows)
            usual_s = math.inf if known is None else known
        limit_s = max(self.timeout_s, LEAST_STUCK_S, STUCK * usual_s)
        silent = f"Client {name} is connected and has not answered for {waited_s:.0f} s"
        if waited_s > limit_s:
            self.monitor.record("stuck", name, f"{silent}. It is left out until it does.")
            self.give_up(client)
        elif not sent.named and waited_s > (
            UNKNOWN_SLOW_S if math.isinf(usual_s) else SLOW * usual_s
        ):
            sent.named = True
            self.note(
                f"{silent}." + f" It is left out at {limit_s:.0f} s." * math.isfinite(limit_s)
            )

    def _next_requests(self) -> Iterable[_Sent]:
        busy = {sent.node for sent in self._sent.values()}
        contested = {self._joined[rival.client][0] for rival in self._rivals.values()}
        for client, node in self._nodes.items():
            # The caller first gets to see which states a site that has just joined holds.
            if node in busy or client in self._just_admitted:
                continue
            if client in contested:
                yield _Sent(node, Packet(Ping()))
            elif self._requests[client]:
                request = self._requests[client][0]
                request.attempts += 1
                if request.attempts <= ATTEMPTS:
                    yield _Sent(node, request.packet, request)
                else:
                    self.note(f"A message to {self.label([client])} failed {ATTEMPTS} times.")
                    self._end(request, None)

    def _send(self, batch: list[_Sent]) -> None:
        for sent in batch:
            sent.certified = self._certified_name(sent.node)
        messages = [
            Message(sent.packet.records(), sent.node, sent.packet.message_type, ttl=TTL_S)
            for sent in batch
        ]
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
        client = self._client(node)
        name = sent.certified if client is None else str(self.policy.names[client])
        if name:
            self.monitor.heard(name)
        try:
            answer = Packet.read(reply)
            if isinstance(answer.header, Refusal):
                self._hear_refusal(node, name, answer.header.reason)
            elif client is None:
                self._greet(node, answer.expect(JoinReply))
            else:
                self._hear_answer(client, sent, answer)
        except ValueError as error:
            self._refuse(node, name, f"its reply is malformed: {error}" if request else str(error))

    def _hear_refusal(self, node: int, name: str | None, reason: str) -> None:
        who = f"client {name}" if name else f"node {node}"
        self.monitor.record("stopped", name or "", f"The site of {who} cannot take part: {reason}")
        self._drop(node)
        for client, own in enumerate(self.policy.names):
            if str(own) == name and client not in self._nodes:
                self.stopped.add(client)
                self.give_up(client)

    def _hear_answer(self, client: int, sent: _Sent, answer: Packet) -> None:
        name, request = str(self.policy.names[client]), sent.request
        if client in self.absent:
            self.absent.remove(client)
            self.monitor.record("returned", name, f"Client {name} answers again.")
        if request is None:  # a ping
            for node in [node for node, rival in self._rivals.items() if rival.client == name]:
                self._refuse(node, name, "another process has joined as this client, and answers")
            return
        self._pace.record(sent.packet.header.kind, client, time.monotonic() - sent.at, request.rows)
        if request in self._requests[client]:
            self._end(request, request.read(answer))

    def _greet(self, node: int, reply: JoinReply) -> None:
        certified = self._certified_name(node)
        if self.transport.certified_name and certified != reply.client:
            if certified is None:
                return
            raise ValueError(
                f"it joined as client {reply.client} with the certificate of client {certified}"
            )
        if reply.client in self.monitor.retired:
            raise ValueError("it has been retired")
        self.policy.check(reply)
        client, process = self._joined.get(reply.client, (None, None))
        if client in self.present and process != reply.process:
            # The first process may be healthy, or what is left of a dead one. A ping will tell.
            self._rivals[node] = reply
        else:
            self._admit(node, reply)

    def _admit(self, node: int, reply: JoinReply) -> None:
        try:
            client = self.policy.admit(reply)
        except ValueError as error:
            return self._refuse(node, reply.client, str(error))
        if (old := self._nodes.get(client)) is not None:  # a stuck process, or a link that was cut
            self._disconnect(old)
            self._send([_Sent(old, refusal("another site has joined under its id"))])
        self._nodes[client], self._joined[reply.client] = node, (client, reply.process)
        self._just_admitted.add(client)
        self.monitor.heard(reply.client)
        was_away = self._away_since.pop(client, None) is not None or client in self.absent
        self.absent.discard(client)
        self.stopped.discard(client)
        said = f"Client {reply.client} {self.policy.arrival}."
        return self.monitor.record("returned", reply.client, said) if was_away else self.note(said)

    def _end(self, request: Request, result: Any) -> None:
        request.result, request.ended_at = result, time.monotonic()
        self.withdraw(request)

    def _refuse(self, node: int, name: str | None, reason: str) -> None:
        who = f"client {name}" if name else f"node {node}"
        self.monitor.record(
            "turned_away", name or "", f"The site of {who} is turned away: {reason}."
        )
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
        if client is not None and client not in self._released | self.absent:
            self._away_since[client], name = time.monotonic(), self.policy.names[client]
            said = f"Waiting {self.timeout_s:g} s for client {name}, who is cut off."
            self.monitor.record("cut_off", name, said)

    def _certified_name(self, node: int) -> str | None:
        return self.transport.certified_name(node) if self.transport.certified_name else None

    def _client(self, node: int) -> int | None:
        return next((client for client, own in self._nodes.items() if own == node), None)

    def _forget(self, node: int) -> int | None:
        """Forget a node. Returns the client that it was, if any."""
        self._sent = {name: sent for name, sent in self._sent.items() if sent.node != node}
        self._rivals.pop(node, None)
        if (client := self._client(node)) is not None:
            del self._nodes[client]
        return client
