"""Sends jobs to real sites and collects their replies, on the real clock."""

import time
from collections.abc import Sequence
from functools import cached_property, partial

from fedcl.client.messages import Job
from fedcl.network.records import to_record
from fedcl.scenario.channels import first_checksum
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.schedule import RoundRules
from fedcl.server.jobs import PendingJob
from fedcl.server.runtime import JobQueue, RoundAbandoned
from fedcl.sites.protocol import Packet, TrainRequest
from fedcl.sites.server.attendance import Attendance
from fedcl.sites.server.outliers import OutlierScreen, UpdateSize
from fedcl.sites.server.router import Request
from fedcl.sites.server.uploads import HeldReply
from fedcl.sites.server.validation import read_reply
from fedcl.sites.server.versions import StateVersions


def train_requests(
    resolved: ResolvedScenario, jobs: Sequence[PendingJob], versions: StateVersions
) -> list[Packet]:
    """The packet of each job. A part that several jobs share is written once."""
    parts = {id(part): part for pending in jobs for part in pending.job.payload.values()}
    records = {key: to_record(part, resolved.layout.saved) for key, part in parts.items()}
    packets = []
    for pending in jobs:
        job = pending.job
        request = TrainRequest(
            start=versions.accepted.get(job.client), keep=versions.kept(job.client), job=job
        )
        payload = {name: records[id(part)] for name, part in job.payload.items()}
        packets.append(Packet(request, payload))
    return packets


class RemoteQueue(JobQueue):
    """The `JobQueue` of a run with real sites.

    Under `sync` it holds the replies until it can compare them. It then hands them over one at a
    time in client order, so that a sum folds each in at once and memory does not grow with sites.
    """

    def __init__(self, attendance: Attendance) -> None:
        self.attendance = attendance
        self.router = attendance.router
        self.versions = attendance.versions
        self.absent = self.router.presence.absent
        self.screen = OutlierScreen()
        self.answered: set[int] = set()
        """The clients that have answered a job in this round."""
        self.lost: set[int] = set()
        """The clients whose job was lost in this round."""
        self._zero = time.monotonic()
        self._under_way: dict[int, tuple[PendingJob, Request]] = {}
        self._screened: list[int] = []
        self._accepted: dict[int, UpdateSize] = {}
        """By client, its latest update that passed the screen. Under `sync`, in this round."""

    @property
    def resolved(self) -> ResolvedScenario:
        """The run's present plan."""
        return self.attendance.resolved

    @property
    def rules(self) -> RoundRules:
        """The schedule's rules."""
        return self.resolved.rules

    def open_round(self) -> None:
        """Begin to count a new round's answers."""
        self.answered = set()
        self.lost = set()
        if not self.rules.rolling:
            self._accepted = {}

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
            rows = int(self.attendance.admission.sizes[job.client, job.position])
            request = Request(job.client, packet, partial(self._hold, pending), rows)
            self._under_way[job.serial] = pending, request
            self.router.post(request)

    def wait(self, until: float) -> list[PendingJob]:
        """Return one job at a time, so that no checkpoint holds a reply whose state a site may
        drop."""
        if not self._screened:
            self.attendance.wait(self._can_screen, until - self.now)
            if not self._can_screen() and self._lacks_majority():  # which no deadline overrules
                self.attendance.wait(lambda: self._can_screen() or not self._lacks_majority())
            self._screen()
        return [self._collect(self._screened[0])] if self._screened else []

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        for pending in in_flight:
            if pending.client not in self.router.presence.present:
                self.router.give_up(pending.client)
            self._collect(pending.job.serial)
        if self.lost and self._lacks_majority():
            raise RoundAbandoned

    def has_first_weights(self, client: int) -> bool:
        reply = self.attendance.admission.replies.get(client)
        return reply is not None and reply.first_weights == self._first_checksum

    @cached_property
    def _first_checksum(self) -> int | None:
        return first_checksum(self.resolved)

    def hurry(self) -> None:
        self.router.hurry()

    def forget(self, job: Job) -> None:
        """Stop tracking a job, and do not send it again."""
        if job.serial in self._under_way:
            self.router.withdraw(self._under_way.pop(job.serial)[1])
        if job.serial in self._screened:
            self._screened.remove(job.serial)

    def forget_all(self) -> None:
        """Stop tracking every job."""
        for pending, _ in list(self._under_way.values()):
            self.forget(pending.job)

    def _hold(self, pending: PendingJob, packet: Packet) -> HeldReply:
        rows = self.attendance.admission.most_rows(pending.client)
        reply = read_reply(self.resolved, rows, packet)
        return HeldReply(self.resolved, reply, pending.download, self.router.monitor.folder.path)

    def _ended(self) -> list[tuple[PendingJob, UpdateSize | None]]:
        """The jobs that have ended, in that order, each with its update's size if it has one."""
        ended = [entry for entry in self._under_way.values() if entry[1].ended_at is not None]
        return [
            (pending, request.result.size if request.result and request.result.size.rows else None)
            for pending, request in sorted(ended, key=lambda entry: entry[1].ended_at or 0)
        ]

    def _can_screen(self) -> bool:
        sizes = [size for _, size in self._ended()]
        updates = [size for size in sizes if size]
        if not sizes or len(sizes) == len(self._under_way):
            return len(sizes) == len(self._under_way)
        has_peer = len(updates) + len(self._accepted) > 1 or bool(self.screen.pace)
        comparable = has_peer or all(size.is_modest for size in updates)
        wanted = 0 if self.rules.rolling else self.rules.goal - len(self._accepted)
        return comparable and len(updates) >= wanted

    def _screen(self) -> None:
        """Judge the jobs that the round will take next, which are the first to have ended."""
        ended = self._ended()
        chosen = []
        sizes = self._accepted | {pending.client: size for pending, size in ended if size}
        for pending, size in ended:
            chosen.append(pending)
            if size:
                peers = [
                    peer_size for client, peer_size in sizes.items() if client != pending.client
                ]
                pending.fault = self.screen.fault(size, peers)
                if pending.fault:
                    name = self.resolved.roster.names[pending.client]
                    said = f"Client {name}'s update of round {pending.job.round} is too large."
                    self.router.monitor.record("rejected", name, said)
                else:
                    self._accepted[pending.client] = size
            if self.rules.rolling or len(self._accepted) >= self.rules.goal:
                break
        self.screen.remember(list(self._accepted.values()))
        self._screened = [pending.job.serial for pending in sorted(chosen, key=lambda p: p.client)]

    def _lacks_majority(self) -> bool:
        """Whether a `sync` round has answers from no more than half of those that it wanted."""
        if self.rules.rolling or not self.rules.majority:
            return False
        asked = {pending.client: request for pending, request in self._under_way.values()}
        answers = len(self.answered) + sum(bool(request.result) for request in asked.values())
        wanted = {*asked, *self.answered, *self.lost, *self.attendance.absent_at_start}
        return 2 * answers <= min(len(wanted - self.router.presence.retired), self.rules.goal)

    def _collect(self, serial: int) -> PendingJob:
        pending, request = self._under_way[serial]
        self.forget(pending.job)
        if request.ended_at is not None:
            pending.reply = request.result.load() if request.result else None
            pending.lost = not request.result
            pending.due_s = request.ended_at - self._zero
            (self.lost if pending.lost else self.answered).add(pending.client)
        return pending
