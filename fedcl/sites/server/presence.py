"""Which clients are there, and on which nodes."""

import time
from collections.abc import Callable, Iterable, Sequence

from fedcl.sites.server.monitor import Monitor, SiteState

MOST_NAMES = 10


class Presence:
    """Follows sites as they join, are cut off, are left out and come back.

    `names` gives the clients' names so far, by number.
    """

    def __init__(
        self, names: Callable[[], Sequence[int | str]], timeout_s: float, monitor: Monitor
    ) -> None:
        self._names = names
        self._timeout_s = timeout_s
        self._monitor = monitor
        self.nodes: dict[int, int] = {}
        """By client, the node of its site."""
        self.absent: set[int] = set()
        """The clients that are no longer waited for, until they come back."""
        self.stopped: set[int] = set()
        """The clients whose sites have said that they cannot take part, until they come back."""
        self.cut_off_at: dict[int, float] = {}
        """The clients that are still waited for although their link is gone, and since when."""
        self.released: set[int] = set()
        """The clients that are expected to disconnect."""
        self.is_resting = False
        """Whether no period is open. A site then hangs up whenever it has news."""
        self.awaited: Callable[[], Iterable[int]] | None = None
        """While no round can be played, gives the clients that are waited for."""

    @property
    def names(self) -> list[str]:
        """The clients' names, by number."""
        return [str(name) for name in self._names()]

    @property
    def present(self) -> set[int]:
        """The clients that have joined, are connected, and are not stuck."""
        return self.nodes.keys() - self.absent

    @property
    def retired(self) -> set[int]:
        """The clients that the operator has retired."""
        if not (retired := self._monitor.retired):
            return set()
        return {client for client, name in enumerate(self.names) if name in retired}

    def name(self, client: int) -> str:
        """One client's name."""
        return str(self._names()[client])

    def label(self, clients: Iterable[int]) -> str:
        """These clients' names for a message to the user, such as `clients 0, 3`."""
        names = [self.name(client) for client in sorted(clients)]
        text = ", ".join(names[:MOST_NAMES])
        if len(names) > MOST_NAMES:
            text += f" and {len(names) - MOST_NAMES} more"
        return f"client {text}" if len(names) == 1 else f"clients {text}"

    def client_on(self, node: int) -> int | None:
        """The client that a node has joined as, if any."""
        return next((client for client, its_node in self.nodes.items() if its_node == node), None)

    def arrive(self, client: int, node: int) -> bool:
        """A client has joined on this node. Returns whether it had been missed."""
        was_missed = self.cut_off_at.pop(client, None) is not None or client in self.absent
        self.nodes[client] = node
        self.absent.discard(client)
        self.stopped.discard(client)
        return was_missed

    def cut_off(self, client: int) -> None:
        """A client's link is gone. It is waited for until the time-out."""
        if self.is_resting or client in self.released | self.absent:
            return
        self.cut_off_at[client] = time.monotonic()
        if self._timeout_s:
            name = self.name(client)
            said = f"Waiting {self._timeout_s:g} s for client {name}, who is cut off."
            self._monitor.record("cut_off", name, said)

    def leave_out(self, client: int) -> None:
        """Stop waiting for a client."""
        self.absent.add(client)
        self.cut_off_at.pop(client, None)

    def publish(self, busy: set[int]) -> None:
        """Write the status, given the clients that have a request to answer."""
        names = self.names
        working = busy - self.absent
        groups: dict[SiteState, Iterable[int]] = {
            "connected": self.present,
            "working": working,
            "cut off": self.cut_off_at,
            "retired": self.retired,
        }
        states: dict[str, SiteState] = dict.fromkeys(names, "absent")
        states |= {names[client]: state for state, group in groups.items() for client in group}
        awaited = sorted(self.awaited() if self.awaited else working)
        self._monitor.refresh(states, [names[client] for client in awaited], bool(self.awaited))
