"""Delivers requests to clients whose nodes come and go."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fedcl.server.runtime import RoundInterrupted
from fedcl.sites.protocol import JoinReply, JoinRequest, Packet, Ping, Refusal, refusal
from fedcl.sites.server.link import Answer, Link, NodeFailed
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.overdue import Wait, Watchdog
from fedcl.sites.server.presence import Presence
from fedcl.sites.server.reception import JoinPolicy, Reception

ATTEMPTS = 5
"""How often one request is sent at most. It may crash a site each time that the site is back."""
POLL_S = 0.2
GRACE_S = 3.0
"""How long a round may still take once the user has asked to stop."""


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
    request: Request | None
    wait: Wait
    certified: str | None
    """The name in the node's certificate. The node may be gone by the time its reply is read."""


_Outgoing = tuple[int, Packet, Request | None]


class NodeRouter:
    """Sends each client its requests, one at a time, and reads the replies.

    If a site reconnects as a new node, its unanswered request is sent again. Nothing happens
    between calls of `poll` or `wait`. The `Reception` admits nodes, the `Watchdog` finds slow
    ones, and `presence` says who is there.
    """

    def __init__(self, link: Link, policy: JoinPolicy, timeout_s: float, monitor: Monitor) -> None:
        self.link = link
        self.monitor = monitor
        self.presence = Presence(lambda: policy.names, timeout_s, monitor)
        self._policy = policy
        self._reception = Reception(policy, link, self.presence, monitor)
        self._watchdog = Watchdog(self.presence, timeout_s, monitor)
        self._requests: defaultdict[int, list[Request]] = defaultdict(list)
        self._sent: dict[str, _Sent] = {}
        self._just_admitted: set[int] = set()
        self._stop_at = math.inf

    @property
    def busy(self) -> set[int]:
        """The clients that have a request to answer."""
        waiting = {client for client, requests in self._requests.items() if requests}
        return waiting | {sent.request.client for sent in self._sent.values() if sent.request}

    @property
    def is_greeting(self) -> bool:
        """Whether a node has yet to say which client it is."""
        return any(isinstance(sent.packet.header, JoinRequest) for sent in self._sent.values())

    def post(self, request: Request) -> None:
        """Queue a request. One for an absent client is lost at once."""
        if request.client in self.presence.absent:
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
                self.link.pause(min(POLL_S, until - now))

    def hurry(self) -> None:
        """Make `wait` raise RoundInterrupted once `GRACE_S` has passed."""
        self._stop_at = time.monotonic() + GRACE_S

    def give_up(self, client: int) -> None:
        """End this client's requests as lost, and send it nothing until it joins again."""
        self.presence.leave_out(client)
        for request in self._requests.pop(client, ()):
            request.ended_at = time.monotonic()

    def turn_away(self, client: int, reason: str, final: bool = True) -> None:
        """Send a refusal to a client that has joined, and go on without it."""
        self._refuse(self.presence.nodes[client], self.presence.name(client), reason, final)

    def poll(self) -> None:
        """Read replies, notice nodes that came, went or are stuck, and send what is due."""
        self._just_admitted.clear()
        # Nodes are listed first, so that a site's last reply is read before it counts as gone.
        online = self.link.nodes()
        for ticket, answer in self.link.receive(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(ticket, None):
                self._receive(sent, answer)
        for node in self._reception.gone(online):
            client = self.presence.client_on(node)
            if (reason := self.link.why_closed(node)) and client is not None:
                self.turn_away(client, reason)
            self._disconnect(node)
        self._leave_out_the_overdue()
        for node, reply in self._reception.successors():
            self._admit(node, reply)
        if self.monitor.due:
            self.publish()
        greetings = [(node, self._policy.greeting, None) for node in self._reception.due(online)]
        self._send([*greetings, *self._next_requests()])

    def publish(self) -> None:
        """Bring the status up to date, and obey any new retirement."""
        self.presence.publish(self.busy)
        for client in self.presence.retired:
            if client in self.presence.nodes:
                self.turn_away(client, "it has been retired")
            self.give_up(client)

    # Sending

    def _next_requests(self) -> Iterator[_Outgoing]:
        busy = {sent.node for sent in self._sent.values()}
        contested = self._reception.contested
        for client, node in sorted(self.presence.nodes.items()):
            # The caller first gets to see which states a site that has just joined holds.
            if node in busy or client in self._just_admitted:
                continue
            if client in contested:
                yield node, Packet(Ping()), None
            elif self._requests[client]:
                request = self._requests[client][0]
                request.attempts += 1
                if request.attempts <= ATTEMPTS:
                    yield node, request.packet, request
                else:
                    label = self.presence.label([client])
                    self.monitor.note(f"A message to {label} failed {ATTEMPTS} times.")
                    self._end(request, None)

    def _send(self, batch: list[_Outgoing]) -> None:
        if not batch:
            return
        names = [self.link.certified_name(node) for node, _, _ in batch]
        tickets = self.link.send([(node, packet) for node, packet, _ in batch])
        for (node, packet, request), name, ticket in zip(batch, names, tickets, strict=True):
            if ticket is None:
                self._retry_later(node, "the message was not accepted")
            else:
                wait = Wait(packet.header.kind, request.rows if request else None)
                self._sent[ticket] = _Sent(node, packet, request, wait, name)

    def _leave_out_the_overdue(self) -> None:
        for client in self._watchdog.cut_off_too_long():
            self.give_up(client)
        for sent in self._sent.values():
            if self._watchdog.is_stuck(sent.node, sent.wait):
                stuck = self.presence.client_on(sent.node)
                assert stuck is not None
                self.give_up(stuck)

    # Receiving

    def _receive(self, sent: _Sent, answer: Answer) -> None:
        if isinstance(sent.packet.header, Refusal):
            return
        node = sent.node
        client = self.presence.client_on(node)
        name = sent.certified if client is None else self.presence.name(client)
        try:
            packet = answer()
            if name:
                self.monitor.heard(name)
            if isinstance(packet.header, Refusal):
                self._hear_refusal(node, name, packet.header.reason)
            elif client is not None:
                self._hear_answer(client, sent, packet)
            elif self._reception.may_enter(node, reply := packet.expect(JoinReply)):
                self._admit(node, reply)
        except NodeFailed as error:
            self._retry_later(node, str(error))
        except ValueError as error:
            reason = f"its reply is malformed: {error}" if sent.request else str(error)
            self._refuse(node, name, reason)

    def _hear_refusal(self, node: int, name: str | None, reason: str) -> None:
        said = f"The site of {_who(node, name)} cannot take part: {reason}"
        self.monitor.record("stopped", name or "", said)
        self._drop(node)
        for client, known in enumerate(self.presence.names):
            if known == name and client not in self.presence.nodes:
                self.presence.stopped.add(client)
                self.give_up(client)

    def _hear_answer(self, client: int, sent: _Sent, packet: Packet) -> None:
        name = self.presence.name(client)
        if client in self.presence.absent:
            self.presence.absent.remove(client)
            self.monitor.record("returned", name, f"Client {name} answers again.")
        if sent.request is None:  # a ping
            reason = "another process has joined as this client, and answers"
            for node, rival in list(self._reception.rivals.items()):
                if rival.client == name:
                    self._refuse(node, name, reason)
            return
        self._watchdog.answered(client, sent.wait)
        if sent.request in self._requests[client]:
            self._end(sent.request, sent.request.read(packet))

    def _end(self, request: Request, result: Any) -> None:
        request.result = result
        request.ended_at = time.monotonic()
        self.withdraw(request)

    # Nodes that come and go

    def _admit(self, node: int, reply: JoinReply) -> None:
        try:
            client = self._reception.number(reply)
        except ValueError as error:
            self._refuse(node, reply.client, str(error), final=False)
            return
        if (old := self.presence.nodes.get(client)) is not None:  # It is stuck, or was cut off.
            self._disconnect(old)
            self._send([(old, refusal("another site has joined under its id"), None)])
        self._reception.seat(client, node)
        self._just_admitted.add(client)

    def _refuse(self, node: int, name: str | None, reason: str, final: bool = True) -> None:
        said = f"The site of {_who(node, name)} is turned away: {reason}."
        self.monitor.record("turned_away", name or "", said)
        self._drop(node)
        self._send([(node, refusal(reason, final), None)])

    def _retry_later(self, node: int, reason: str) -> None:
        self.monitor.note(f"Node {node} failed: {reason[:1000]}")
        self._disconnect(node)
        self._reception.greet_later(node)

    def _drop(self, node: int) -> None:
        if (client := self._forget(node)) is not None:
            self.give_up(client)

    def _disconnect(self, node: int) -> None:
        if (client := self._forget(node)) is not None:
            self.presence.cut_off(client)

    def _forget(self, node: int) -> int | None:
        """Forget a node. Returns the client that it was, if any."""
        self._sent = {ticket: sent for ticket, sent in self._sent.items() if sent.node != node}
        self._reception.rivals.pop(node, None)
        if (client := self.presence.client_on(node)) is not None:
            del self.presence.nodes[client]
        return client


def _who(node: int, name: str | None) -> str:
    return f"client {name}" if name else f"node {node}"
