"""Which of its saved states each site starts from, and which older ones it must keep."""

from dataclasses import dataclass, field

from fedcl.server.checkpoint import KEPT


@dataclass
class StateVersions:
    """The server's record of the sites' states, each named by the serial number of its job."""

    accepted: dict[int, int] = field(default_factory=dict)
    """By client, its last job that was merged."""
    at_round_start: dict[int, int] = field(default_factory=dict)
    """`accepted` when the round began, since a round can be abandoned."""
    checkpoints: list[dict[int, int]] = field(default_factory=list)
    """`accepted` at each checkpoint that the server could go back to."""
    endings: list[dict[int, int]] = field(default_factory=list)
    """`accepted` before each extension, to which `fedcl rollback` can return."""

    def kept(self, client: int) -> tuple[int, ...]:
        """The states of this client that the server could go back to."""
        earlier = (self.at_round_start, *self.checkpoints, *self.endings)
        return tuple(sorted({then[client] for then in earlier if client in then}))

    def mark(self) -> None:
        """Record a new checkpoint. One more is remembered than the disk keeps, in case writing
        fails."""
        self.checkpoints = [*self.checkpoints[-KEPT:], dict(self.accepted)]
