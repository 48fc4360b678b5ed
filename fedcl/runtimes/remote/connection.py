"""What a switchboard is given: a way to the sites, a gate for them, and how long to wait."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from flwr.serverapp import Grid

from fedcl.runtimes.remote.protocol import JoinReply, JoinRequest


@dataclass(frozen=True)
class Transport:
    """A grid, and what some transports offer beyond it."""

    name: str
    grid: Grid
    pause: Callable[[float], None] = time.sleep
    certified_name: Callable[[int], str | None] | None = None
    """Who a node has proved to be; None once it is gone. Without this, nodes are believed."""


@dataclass(frozen=True)
class Timeouts:
    timeout_s: float = 120.0
    """How long a site may be out of reach before the run goes on without it."""
    wait_s: float = 600.0
    """How long the server waits for sites before it begins."""
    linger_s: float = 10.0
    """How long the server of a finished run listens for sites that missed its end."""


class Gate(Protocol):
    greeting: JoinRequest
    arrival: str
    """What the log says of a client that was admitted."""

    @property
    def names(self) -> Sequence[int | str]: ...

    def admit(self, told: JoinReply, /) -> int:
        """The client that this site is. Raises ValueError with the reason to turn it away."""
