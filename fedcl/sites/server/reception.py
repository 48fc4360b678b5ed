"""Greets new nodes, and admits each as the client that it says it is."""

import math
import time
from collections.abc import Sequence
from typing import Protocol

from fedcl.sites.protocol import JoinReply, Packet
from fedcl.sites.server.link import Link
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.presence import Presence

REJOIN_S = 5.0
"""How long after an error a node is asked to join again."""


class JoinPolicy(Protocol):
    """Decides which sites may join, and which client each of them is."""

    greeting: Packet
    """The `JoinRequest` that a new node is sent."""
    arrival: str
    """What the log says of a client that was admitted."""

    @property
    def names(self) -> Sequence[int | str]:
        """The clients' names, by client number."""

    def check(self, reply: JoinReply, /) -> None:
        """Raise ValueError with a reason to turn a site away, and remember nothing of it."""

    def admit(self, reply: JoinReply, /) -> int:
        """The number of the client that replied. Raises ValueError with a reason to refuse it."""


class Reception:
    """Knows which nodes have been greeted, and which process holds each client's name."""

    def __init__(
        self, policy: JoinPolicy, link: Link, presence: Presence, monitor: Monitor
    ) -> None:
        self._policy = policy
        self._link = link
        self._presence = presence
        self._monitor = monitor
        self._greet_at: dict[int, float] = {}
        self._holders: dict[str, tuple[int, str]] = {}
        """By name, each admitted site's client number and process."""
        self.rivals: dict[int, JoinReply] = {}
        """By node, processes that want to be a client that another process is."""

    def due(self, online: set[int]) -> list[int]:
        """The nodes to greet now. They count as greeted from here on."""
        now = time.monotonic()
        nodes = [node for node in sorted(online) if self._greet_at.get(node, now) <= now]
        self._greet_at |= dict.fromkeys(nodes, math.inf)
        return nodes

    def gone(self, online: set[int]) -> set[int]:
        """The greeted nodes that are no longer `online`. They count as new from here on."""
        nodes = self._greet_at.keys() - online
        for node in nodes:
            del self._greet_at[node]
        return nodes

    def greet_later(self, node: int) -> None:
        """Ask a node that has failed to join again, after a while."""
        self._greet_at[node] = time.monotonic() + REJOIN_S

    def may_enter(self, node: int, reply: JoinReply) -> bool:
        """Whether a node can be admitted now. Raises ValueError with a reason to turn it away."""
        certified = self._link.certified_name(node)
        if self._link.certifies and certified != reply.client:
            if certified is None:  # It is gone again.
                return False
            raise ValueError(
                f"it joined as client {reply.client} with the certificate of client {certified}"
            )
        if reply.client in self._monitor.retired:
            raise ValueError("it has been retired")
        self._policy.check(reply)
        client, process = self._holders.get(reply.client, (None, None))
        if client in self._presence.present and process != reply.process:
            # The first process may be healthy, or what is left of a dead one. A ping will tell.
            self.rivals[node] = reply
            return False
        return True

    def number(self, reply: JoinReply) -> int:
        """Admit a site, and return its client. Raises ValueError with a reason to turn it away."""
        client = self._policy.admit(reply)
        self._holders[reply.client] = client, reply.process
        return client

    def seat(self, client: int, node: int) -> None:
        """From now on this node is the client's."""
        name = self._presence.name(client)
        self._monitor.heard(name)
        said = f"Client {name} {self._policy.arrival}."
        if self._presence.arrive(client, node):
            self._monitor.record("returned", name, said)
        else:
            self._monitor.note(said)

    @property
    def contested(self) -> set[int]:
        """The clients whose name a rival wants."""
        return {self._holders[rival.client][0] for rival in self.rivals.values()}

    def successors(self) -> list[tuple[int, JoinReply]]:
        """The rivals whose client's first process has gone. They are rivals no longer."""
        present = self._presence.present
        nodes = [
            node
            for node, rival in self.rivals.items()
            if self._holders[rival.client][0] not in present
        ]
        return [(node, self.rivals.pop(node)) for node in nodes]
