"""Every byte of training traffic, as the rows of `messages.csv`."""

from collections import Counter
from typing import Any, NamedTuple

from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import JobOutcome, PendingJob


class Transfer(NamedTuple):
    """One part of a payload on its way to one recipient."""

    direction: str
    part: str
    size: int
    sent_s: float | None
    arrived_s: float | None


class Ledger:
    """One round's entries. A job is entered, both ways, in the round that settles it."""

    def __init__(self, resolved: ResolvedScenario, round: int) -> None:
        self.names = resolved.roster.names
        self.topology = resolved.capabilities.topology
        self.round = round
        self.rows: list[tuple[Any, ...]] = []
        self.bytes: Counter[str] = Counter()
        """By direction, and again under `wasted` if they were not merged."""
        self.outcomes: Counter[JobOutcome] = Counter()

    def transfers(self, pending: PendingJob) -> list[Transfer]:
        """The traffic that a job has caused. It holds sizes only, and none of the tensors."""
        down = self.topology.downloaded(pending.job.payload).items()
        up = pending.reply.payload.items() if pending.reply else ()
        way = self.topology.upload_direction
        downloads = [
            Transfer("down", n, e.size, pending.sent_s, pending.reached_s) for n, e in down
        ]
        uploads = [Transfer(way, n, e.size, pending.left_s, pending.due_s) for n, e in up]
        return downloads + uploads * pending.copies

    def enter(
        self, client: int, transfers: list[Transfer], outcome: JobOutcome, staleness: int
    ) -> None:
        """Record one job's traffic, with what became of the job."""
        self.outcomes[outcome] += 1
        for transfer in transfers:
            self.rows.append((self.round, self.names[client], *transfer, staleness, outcome))
            self.bytes[transfer.direction] += transfer.size
            self.bytes["wasted"] += 0 if outcome == "merged" else transfer.size
