"""Turns a grid's nodes, which come and go, into clients to whom letters can be sent."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, MessageType
from flwr.common.serde import message_to_proto

from fedcl.runtimes.remote.letters import Introduction, Letter, Refusal, refusal
from fedcl.runtimes.remote.line import Gate, Line
from fedcl.strategies.records import ensure_identity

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
class Errand:
    client: int
    letter: Letter
    read: Callable[[Letter], Any]
    """Makes the result of an answer. A ValueError turns the site away."""
    result: Any = None
    ended_at: float | None = None
    """By `time.monotonic`. An errand that ends with no result is lost."""
    attempts: int = 0


@dataclass(frozen=True)
class _Sent:
    node: int
    letter: Letter
    errand: Errand | None = None


class Switchboard:
    """A node is sent one letter at a time. What it leaves unanswered goes to its successor."""

    def __init__(
        self, line: Line, gate: Gate, timeout_s: float, note: Callable[[str], None]
    ) -> None:
        ensure_identity()
        self.line, self.gate, self.timeout_s, self.note = line, gate, timeout_s, note
        self.absent: set[int] = set()
        """The clients that are no longer waited for, until they come back."""
        self.wire: Counter[str] = Counter(dict.fromkeys(WIRE, 0))
        self._nodes: dict[int, int] = {}
        self._greet_at: dict[int, float] = {}
        self._away_since: dict[int, float] = {}
        self._errands: defaultdict[int, list[Errand]] = defaultdict(list)
        self._sent: dict[str, _Sent] = {}
        self._released: set[int] = set()
        self._stop_at = math.inf

    @property
    def present(self) -> set[int]:
        return set(self._nodes)

    @property
    def busy(self) -> set[int]:
        """The clients that have an errand to answer."""
        waiting = {client for client, errands in self._errands.items() if errands}
        return waiting | {sent.errand.client for sent in self._sent.values() if sent.errand}

    def post(self, errand: Errand) -> None:
        if errand.client in self.absent:
            errand.ended_at = time.monotonic()
        else:
            self._errands[errand.client].append(errand)

    def withdraw(self, errand: Errand) -> None:
        if errand in self._errands[errand.client]:
            self._errands[errand.client].remove(errand)

    def wait(self, done: Callable[[], object], seconds: float = math.inf) -> None:
        until = time.monotonic() + seconds
        while True:
            self.poll()
            now = time.monotonic()
            if done() or now >= until:
                return
            if now >= self._stop_at:
                raise KeyboardInterrupt
            self.line.pause(min(POLL_S, until - now))

    def hurry(self) -> None:
        self._stop_at = time.monotonic() + GRACE_S

    def give_up(self, client: int) -> None:
        """Lose this client's errands, and send it nothing until it joins again."""
        self.absent.add(client)
        self._away_since.pop(client, None)
        for errand in self._errands.pop(client, ()):
            errand.ended_at = time.monotonic()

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
        online = set(self.line.grid.get_node_ids())
        for reply in self.line.grid.pull_messages(list(self._sent)) if self._sent else ():
            if sent := self._sent.pop(reply.metadata.reply_to_message_id, None):
                self._count(reply, sent.letter, "up")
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
        greeting = Letter(self.gate.greeting)
        self._send([*(_Sent(node, greeting) for node in due), *self._next_errands()])

    def _next_errands(self) -> Iterable[_Sent]:
        busy = {sent.node for sent in self._sent.values()}
        for client, node in self._nodes.items():
            if node not in busy and self._errands[client]:
                errand = self._errands[client][0]
                errand.attempts += 1
                if errand.attempts <= ATTEMPTS:
                    yield _Sent(node, errand.letter, errand)
                else:
                    self.note(f"A message to {self.label([client])} failed {ATTEMPTS} times.")
                    self._end(errand, None)

    def _send(self, batch: list[_Sent]) -> None:
        messages = [Message(s.letter.records(), s.node, s.letter.message_type) for s in batch]
        names = list(self.line.grid.push_messages(messages)) if batch else []
        for place, (sent, message) in enumerate(zip(batch, messages, strict=True)):
            if place < len(names) and names[place]:
                self._sent[names[place]] = sent
                self._count(message, sent.letter, "down")
            else:
                self._retry_later(sent.node, "the message was not accepted")

    def _count(self, message: Message, asked: Letter, way: str) -> None:
        purpose = _PURPOSES.get(asked.message_type, "control")
        self.wire[f"{purpose}_{way}_bytes"] += message_to_proto(message).ByteSize()

    def _receive(self, sent: _Sent, reply: Message) -> None:
        node, errand = sent.node, sent.errand
        if isinstance(sent.letter.header, Refusal):
            return
        if reply.has_error():
            self._retry_later(node, reply.error.reason or f"error {reply.error.code}")
            return
        certified = self.line.certified_name(node) if self.line.certified_name else None
        who = f"client {certified}" if certified else f"node {node}"
        who = self.label([errand.client]) if errand else who
        try:
            answer = Letter.read(reply)
            if isinstance(answer.header, Refusal):
                self.note(f"The site of {who} cannot take part: {answer.header.reason}")
                self._drop(node)
            elif errand is None:
                self._admit(node, answer, certified)
            elif errand in self._errands[errand.client]:
                self._end(errand, errand.read(answer))
        except ValueError as error:
            self._refuse(node, who, f"its reply is malformed: {error}" if errand else str(error))

    def _admit(self, node: int, answer: Letter, certified: str | None) -> None:
        hello = answer.header
        if not isinstance(hello, Introduction):
            raise ValueError("it did not answer the greeting")
        if self.line.certified_name and certified != hello.client:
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

    def _end(self, errand: Errand, result: Any) -> None:
        errand.result, errand.ended_at = result, time.monotonic()
        self.withdraw(errand)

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
