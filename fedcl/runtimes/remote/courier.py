"""Flights on the real clock."""

import time
from collections.abc import Callable, Sequence
from functools import partial

from fedcl.client.messages import Job, Reply
from fedcl.network import pack
from fedcl.runtimes.remote.letters import Letter, Trained, Work
from fedcl.runtimes.remote.lineage import Lineage
from fedcl.runtimes.remote.switchboard import Errand, Switchboard
from fedcl.server import Plan
from fedcl.server.flight import Flight


class RealCourier:
    def __init__(self, plan: Plan, board: Switchboard, lineage: Lineage) -> None:
        self.plan, self.board, self.lineage = plan, board, lineage
        self.absent = board.absent
        self._zero = time.monotonic()
        self._under_way: dict[int, tuple[Flight, Errand]] = {}

    @property
    def now(self) -> float:
        return time.monotonic() - self._zero

    @now.setter
    def now(self, seconds: float) -> None:
        self._zero = time.monotonic() - seconds

    def send(self, flights: Sequence[Flight]) -> None:
        shared = {id(part): part for flight in flights for part in flight.job.parcel.values()}
        packed = {key: pack(part) for key, part in shared.items()}
        for flight in flights:
            job = flight.job
            work = Work(
                start=self.lineage.accepted.get(job.client), keep=self.lineage.kept(job.client),
                serial=job.serial, round=job.round, repeat=job.repeat, position=job.position,
                closes=job.closes,
            )  # fmt: skip
            letter = Letter(work, {name: packed[id(part)] for name, part in job.parcel.items()})
            read: Callable[[Letter], Reply] = partial(self._reply, job.client)
            self._under_way[job.serial] = flight, Errand(job.client, letter, read)
            self.board.post(self._under_way[job.serial][1])

    def wait(self, until: float) -> list[Flight]:
        """One flight at a time, so that no checkpoint holds a reply whose state a site may drop."""
        self.board.wait(self._ended, until - self.now)
        ended = self._ended()
        return [self._land(min(ended)[1])] if ended else []

    def recall(self, flights: Sequence[Flight]) -> None:
        for flight in flights:
            if flight.client not in self.board.present:
                self.board.give_up(flight.client)
            self._land(flight.job.serial)

    def hurry(self) -> None:
        self.board.hurry()

    def forget(self, job: Job) -> None:
        if job.serial in self._under_way:
            self.board.withdraw(self._under_way.pop(job.serial)[1])

    def _ended(self) -> list[tuple[float, int]]:
        errands = ((serial, errand) for serial, (_, errand) in self._under_way.items())
        return [(e.ended_at, serial) for serial, e in errands if e.ended_at is not None]

    def _land(self, serial: int) -> Flight:
        flight, errand = self._under_way[serial]
        self.forget(flight.job)
        if errand.ended_at is not None:
            flight.reply, flight.lost = errand.result, errand.result is None
            flight.due_s = errand.ended_at - self._zero
        return flight

    def _reply(self, client: int, letter: Letter) -> Reply:
        told = letter.header
        if not isinstance(told, Trained):
            raise ValueError("it does not answer a job")
        rows = int(self.plan.roster.sizes[client].sum())
        if told.examples > rows:
            raise ValueError(f"it claims {told.examples} examples, and joined with {rows}")
        parcel = letter.parcel(self.plan.layout.device)
        return Reply(parcel, told.examples, told.trained, told.loss, told.skipped)
