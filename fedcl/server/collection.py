"""How a round's uploads reach its aggregator: one by one, or as a secure sum (`secure.py`)."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from fedcl.client.messages import Reply
from fedcl.methods import Server, Update
from fedcl.methods.aggregation import Aggregator
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import JobOutcome, PendingJob
from fedcl.server.ledger import Transfer
from fedcl.server.plan import RoundPlan
from fedcl.server.runtime import Runtime
from fedcl.server.validation import validate_uploads


class Accepted(NamedTuple):
    """A job whose upload has been taken in. Its reply no longer holds the upload."""

    pending: PendingJob
    reply: Reply
    transfers: list[Transfer]


class Collected(NamedTuple):
    """What the aggregator holds at the end of a round."""

    kept: list[Accepted]
    left_out: list[tuple[Accepted, JobOutcome]]
    loss: float | None
    """The training loss of the kept updates, as a mean over their rows."""


class Intake(NamedTuple):
    """All that a collector is given of its round."""

    resolved: ResolvedScenario
    plan: RoundPlan
    server: Server
    version: int
    aggregator: Aggregator
    runtime: Runtime
    note: Callable[[str], None]


class Collector(Protocol):
    """Takes the uploads of one round to its aggregator."""

    def take(self, arrived: Sequence[PendingJob], wanted: int, lowest_awaited: float) -> str | None:
        """Take in the upload of the first of these jobs, or else say what is wrong with it.

        The round has room for `wanted` more. `lowest_awaited` is the lowest client that may still
        answer.
        """

    def finish(self, accepted: list[Accepted]) -> Collected:
        """No more replies will come. `accepted` are in client order."""


class SingleUploads(Collector):
    """Decodes and checks each upload, and gives it to the aggregator at once."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._validated: dict[int, Update | str] = {}

    def take(self, arrived: Sequence[PendingJob], wanted: int, lowest_awaited: float) -> str | None:
        intake = self._intake
        serial = arrived[0].job.serial
        if serial not in self._validated:  # Many are checked faster than each by itself.
            self._validated = validate_uploads(
                intake.resolved, intake.server, intake.version, arrived[:wanted]
            )
        update = self._validated.pop(serial)
        if isinstance(update, str):
            return update
        intake.aggregator.add(update, min(lowest_awaited, update.client + 1))
        return None

    def finish(self, accepted: list[Accepted]) -> Collected:
        losses = [job.reply.loss for job in accepted]
        rows = [job.reply.examples for job in accepted]
        return Collected(accepted, [], mean_loss(losses, rows))


def mean_loss(losses: Sequence[float], rows: Sequence[float]) -> float | None:
    """The mean of losses over so many rows each. None if there are none."""
    return float(np.average(losses, weights=rows)) if losses else None
