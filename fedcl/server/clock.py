"""Simulated time: one queue of events, and nothing sleeps."""

import heapq
from collections.abc import Callable, Sequence

from fedcl.client.messages import Job, Parcel, Reply
from fedcl.core.randomness import address
from fedcl.server.flight import Flight
from fedcl.server.plan import Plan


class VirtualCourier:
    """A flight takes latency + download + training + latency + upload.

    Its upload's size is not known until it is trained, so it is first queued at the earliest time
    at which it could end. When the first such time comes, every flight that is still untrained is
    trained in one batch. That is how asynchronous clients are batched too.
    """

    def __init__(self, plan: Plan, train: Callable[[Sequence[Job]], list[Reply]]) -> None:
        self.plan, self.links, self.train = plan, plan.links, train
        self.now = 0.0
        self.absent: set[int] = set()
        self._queue: list[tuple[float, bool, int, Flight]] = []

    def send(self, flights: Sequence[Flight]) -> None:
        for flight in flights:
            if flight.reached_s is None:
                self._depart(flight)
            heapq.heappush(self._queue, _event(flight))

    def wait(self, until: float) -> list[Flight]:
        while self._queue and self._queue[0][0] <= until + _TICK / 2:
            self.now, known, _, _ = self._queue[0]
            if not known:
                self._train_all()
                continue
            ended = []
            while self._queue and self._queue[0][0] == self.now:
                ended.append(heapq.heappop(self._queue)[-1])
            return ended
        self.now = _instant(until)
        return []

    def recall(self, flights: Sequence[Flight]) -> None:
        self._train_all()  # a late client uploads all the same, and the ledger counts it
        self._queue = []

    def hurry(self) -> None:
        """Nothing here waits."""

    def _depart(self, flight: Flight) -> None:
        job, plan = flight.job, self.plan
        free = plan.strategy.serverless or not job.parcel
        download = 0 if free else self.links.download_s(job.client, _size(job.parcel))
        flight.reached_s = _instant(flight.sent_s + download)
        training = plan.scenario.training
        examples = training.examples(int(plan.roster.sizes[job.client, job.position]))
        chance = plan.scenario.clients.dropout
        draw = address(plan.seed, "dropout", job.client, job.round, job.repeat) / 2**63
        if draw < chance:
            flight.lost, examples = True, round(examples * draw / chance)
        else:  # BatchNorm may leave out a row in each pass
            examples = max(0, examples - (training.steps or training.epochs))
        flight.due_s = _instant(flight.reached_s + self.links.train_s(job.client, examples))

    def _train_all(self) -> None:
        untrained = sorted(
            (flight for _, known, _, flight in self._queue if not known), key=lambda f: f.client
        )
        if not untrained:
            return
        for flight, reply in zip(untrained, self.train([f.job for f in untrained]), strict=True):
            assert flight.reached_s is not None
            size = _size(reply.parcel) * flight.copies
            flight.reply = reply
            flight.left_s = _instant(
                flight.reached_s + self.links.train_s(flight.client, reply.trained)
            )
            upload = self.links.upload_s(flight.client, size) if size else 0
            flight.due_s = max(self.now, _instant(flight.left_s + upload))
        self._queue = sorted(_event(flight) for *_, flight in self._queue)


_TICK = 1e-9


def _instant(seconds: float) -> float:
    """To the nanosecond, so that times which are equal on paper are one instant."""
    return round(seconds, 9)


def _event(flight: Flight) -> tuple[float, bool, int, Flight]:
    return flight.due_s, flight.lost or flight.reply is not None, flight.client, flight


def _size(parcel: Parcel) -> int:
    return sum(part.size for part in parcel.values())
