"""Every byte of training traffic, as the rows of `messages.csv`."""

from collections import Counter
from typing import Any

from fedcl.client.messages import Parcel
from fedcl.server.flight import Flight, Outcome
from fedcl.server.plan import Plan


class Ledger:
    """One round's entries. A flight is entered, both ways, in the round that settles it."""

    def __init__(self, plan: Plan, round: int) -> None:
        self.plan, self.round = plan, round
        self.rows: list[tuple[Any, ...]] = []
        self.bytes: Counter[str] = Counter()
        """By direction, and again under `wasted` if they were not merged."""
        self.outcomes: Counter[Outcome] = Counter()

    def enter(self, flight: Flight, outcome: Outcome, staleness: int) -> None:
        self.outcomes[outcome] += 1
        name, serverless = self.plan.roster.names[flight.client], self.plan.strategy.serverless

        def write(
            direction: str, parcel: Parcel, sent: float | None, arrived: float | None
        ) -> None:
            for part, encoded in parcel.items():
                size = encoded.size
                self.rows.append(
                    (self.round, name, direction, part, size, sent, arrived, staleness, outcome)
                )
                self.bytes[direction] += size
                self.bytes["wasted"] += 0 if outcome == "merged" else size

        # Without a server, what a client starts from was counted when its neighbours sent it.
        if not serverless:
            write("down", flight.job.parcel, flight.sent_s, flight.reached_s)
        if flight.reply is not None:
            for _ in range(flight.copies):
                write(
                    "peer" if serverless else "up", flight.reply.parcel, flight.left_s, flight.due_s
                )
