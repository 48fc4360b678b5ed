"""Which of its saved states each site is to start from, and which it must keep."""

from dataclasses import dataclass, field

from fedcl.server.checkpoint import KEPT


@dataclass
class StateVersions:
    """A state is named by the serial number of the job that led to it."""

    accepted: dict[int, int] = field(default_factory=dict)
    """By client, its last job that was merged."""
    checkpoints: list[dict[int, int]] = field(default_factory=list)
    """`accepted` at each checkpoint that the server could go back to."""

    def kept(self, client: int) -> tuple[int, ...]:
        return tuple(sorted({then[client] for then in self.checkpoints if client in then}))

    def mark(self) -> None:
        """One more is remembered than the disk keeps, because writing this one may fail."""
        self.checkpoints = [*self.checkpoints[-KEPT:], dict(self.accepted)]
