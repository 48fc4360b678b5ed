"""Flights on the real clock."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fedcl.client.messages import Job, Reply
from fedcl.network import pack
from fedcl.runtimes.remote.protocol import Packet, TrainReply, TrainRequest
from fedcl.runtimes.remote.router import NodeRouter, Request
from fedcl.runtimes.remote.state_versions import StateVersions
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import PendingJob


class RemoteQueue:
    def __init__(
        self, resolved: ResolvedScenario, router: NodeRouter, versions: StateVersions
    ) -> None:
        self.resolved, self.router, self.versions = resolved, router, versions
        self.absent = router.absent
        self._zero = time.monotonic()
        self._under_way: dict[int, tuple[PendingJob, Request]] = {}

    @property
    def now(self) -> float:
        return time.monotonic() - self._zero

    @now.setter
    def now(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        shared = {id(part): part for pending in in_flight for part in pending.job.payload.values()}
        packed = {key: pack(part) for key, part in shared.items()}
        for pending in in_flight:
            job = pending.job
            start, keep = self.versions.accepted.get(job.client), self.versions.kept(job.client)
            header = TrainRequest(start=start, keep=keep, job=job)
            packet = Packet(header, {name: packed[id(part)] for name, part in job.payload.items()})
            read: Callable[[Packet], Reply] = partial(self._reply, job.client)
            self._under_way[job.serial] = pending, Request(job.client, packet, read)
            self.router.post(self._under_way[job.serial][1])

    def wait(self, until: float) -> list[PendingJob]:
        """One flight at a time, so that no checkpoint holds a reply whose state a site may drop."""
        self.router.wait(self._ended, until - self.now)
        ended = self._ended()
        return [self._land(min(ended)[1])] if ended else []

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        for pending in in_flight:
            if pending.client not in self.router.present:
                self.router.give_up(pending.client)
            self._land(pending.job.serial)

    def hurry(self) -> None:
        self.router.hurry()

    def forget(self, job: Job) -> None:
        if job.serial in self._under_way:
            self.router.withdraw(self._under_way.pop(job.serial)[1])

    def _ended(self) -> list[tuple[float, int]]:
        requests = ((serial, request) for serial, (_, request) in self._under_way.items())
        return [(e.ended_at, serial) for serial, e in requests if e.ended_at is not None]

    def _land(self, serial: int) -> PendingJob:
        pending, request = self._under_way[serial]
        self.forget(pending.job)
        if request.ended_at is not None:
            pending.reply, pending.lost = request.result, request.result is None
            pending.due_s = request.ended_at - self._zero
        return pending

    def _reply(self, client: int, packet: Packet) -> Reply:
        if not isinstance(packet.header, TrainReply):
            raise ValueError("it does not answer a job")
        reply, rows = packet.header.reply, int(self.resolved.roster.sizes[client].sum())
        if reply.examples > rows:
            raise ValueError(f"it claims {reply.examples} examples, and joined with {rows}")
        return replace(reply, payload=packet.payload(self.resolved.layout.device))
