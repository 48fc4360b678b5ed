"""Every byte of training traffic, as the rows of `messages.csv`."""

from collections import Counter
from typing import Any

from fedcl.client.messages import EncodedPayload
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import JobOutcome, PendingJob


class Ledger:
    """One round's entries. A flight is entered, both ways, in the round that settles it."""

    def __init__(self, resolved: ResolvedScenario, round: int) -> None:
        self.resolved, self.round = resolved, round
        self.rows: list[tuple[Any, ...]] = []
        self.bytes: Counter[str] = Counter()
        """By direction, and again under `wasted` if they were not merged."""
        self.outcomes: Counter[JobOutcome] = Counter()

    def enter(self, pending: PendingJob, outcome: JobOutcome, staleness: int) -> None:
        self.outcomes[outcome] += 1
        name, serverless = (
            self.resolved.roster.names[pending.client],
            self.resolved.strategy.serverless,
        )

        def write(
            direction: str, encoded: EncodedPayload, sent: float | None, arrived: float | None
        ) -> None:
            for part, encoded in encoded.items():
                size = encoded.size
                self.rows.append(
                    (self.round, name, direction, part, size, sent, arrived, staleness, outcome)
                )
                self.bytes[direction] += size
                self.bytes["wasted"] += 0 if outcome == "merged" else size

        # Without a server, what a client starts from was counted when its neighbours sent it.
        if not serverless:
            write("down", pending.job.payload, pending.sent_s, pending.reached_s)
        if pending.reply is not None:
            for _ in range(pending.copies):
                write(
                    "peer" if serverless else "up",
                    pending.reply.payload,
                    pending.left_s,
                    pending.due_s,
                )
