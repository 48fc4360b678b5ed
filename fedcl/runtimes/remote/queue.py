"""Sends jobs to real sites and collects their replies, on the real clock."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from fedcl.client.messages import Job
from fedcl.runtimes.remote.protocol import Packet, TrainRequest
from fedcl.runtimes.remote.records import to_record
from fedcl.runtimes.remote.router import NodeRouter, Request
from fedcl.runtimes.remote.validation import read_reply
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.checkpoint import KEPT
from fedcl.server.jobs import PendingJob
from fedcl.server.runtime import JobQueue


@dataclass
class StateVersions:
    """Tracks which saved state each site starts from, and which older ones it must keep.

    A state is named by the serial number of the job that led to it.
    """

    accepted: dict[int, int] = field(default_factory=dict)
    """By client, its last job that was merged."""
    checkpoints: list[dict[int, int]] = field(default_factory=list)
    """`accepted` at each checkpoint that the server could go back to."""

    def kept(self, client: int) -> tuple[int, ...]:
        """The states of this client that a checkpoint refers to."""
        return tuple(sorted({then[client] for then in self.checkpoints if client in then}))

    def mark(self) -> None:
        """Record a new checkpoint. One more is remembered than the disk keeps, in case writing
        fails."""
        self.checkpoints = [*self.checkpoints[-KEPT:], dict(self.accepted)]


def train_requests(
    resolved: ResolvedScenario, jobs: Sequence[PendingJob], versions: StateVersions
) -> list[Packet]:
    """The packet of each job. A part that several jobs share is written once."""
    parts = {id(part): part for pending in jobs for part in pending.job.payload.values()}
    records = {key: to_record(part, resolved.layout.saved) for key, part in parts.items()}
    return [
        Packet(
            TrainRequest(
                start=versions.accepted.get(job.client), keep=versions.kept(job.client), job=job
            ),
            {name: records[id(part)] for name, part in job.payload.items()},
        )
        for job in (pending.job for pending in jobs)
    ]


class RemoteQueue(JobQueue):
    """The `JobQueue` of a run with real sites."""

    def __init__(
        self, resolved: ResolvedScenario, router: NodeRouter, versions: StateVersions
    ) -> None:
        self.resolved, self.router, self.versions = resolved, router, versions
        self.absent = router.absent
        self._zero = time.monotonic()
        self._under_way: dict[int, tuple[PendingJob, Request]] = {}

    @property
    def now(self) -> float:
        """The run's time in seconds. A resumed run sets it to where it stopped."""
        return time.monotonic() - self._zero

    @now.setter
    def now(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        packets = train_requests(self.resolved, in_flight, self.versions)
        for pending, packet in zip(in_flight, packets, strict=True):
            job = pending.job
            request = Request(job.client, packet, partial(read_reply, self.resolved, job.client))
            self._under_way[job.serial] = pending, request
            self.router.post(request)

    def wait(self, until: float) -> list[PendingJob]:
        """Return one job at a time, so that no checkpoint holds a reply whose state a site may
        drop."""
        self.router.wait(self._ended, until - self.now)
        ended = self._ended()
        return [self._collect(min(ended)[1])] if ended else []

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        for pending in in_flight:
            if pending.client not in self.router.present:
                self.router.give_up(pending.client)
            self._collect(pending.job.serial)

    def hurry(self) -> None:
        self.router.hurry()

    def forget(self, job: Job) -> None:
        """Stop tracking a job, and do not send it again."""
        if job.serial in self._under_way:
            self.router.withdraw(self._under_way.pop(job.serial)[1])

    def _ended(self) -> list[tuple[float, int]]:
        requests = ((serial, request) for serial, (_, request) in self._under_way.items())
        return [(r.ended_at, serial) for serial, r in requests if r.ended_at is not None]

    def _collect(self, serial: int) -> PendingJob:
        pending, request = self._under_way[serial]
        self.forget(pending.job)
        if request.ended_at is not None:
            pending.reply, pending.lost = request.result, request.result is None
            pending.due_s = request.ended_at - self._zero
        return pending
