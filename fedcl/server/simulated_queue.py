"""Simulated time: one queue of events, and nothing sleeps."""

import heapq
from collections.abc import Callable, Sequence

from fedcl.client.messages import EncodedPayload, Job, Reply
from fedcl.core.randomness import address
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.jobs import PendingJob


class SimulatedQueue:
    """A `JobQueue` on a simulated clock. A job takes its download, its training and its upload.

    The upload's size is not known until the client is trained, so a job is first queued at the
    earliest time at which it could end. When the first such time comes, every job that is still
    untrained is trained in one batch. That is how asynchronous clients are batched too.
    """

    def __init__(
        self, resolved: ResolvedScenario, train: Callable[[Sequence[Job]], list[Reply]]
    ) -> None:
        self.resolved = resolved
        self.links = resolved.links
        self.train = train
        self.now = 0.0
        self.absent: set[int] = set()
        self._queue: list[tuple[float, bool, int, PendingJob]] = []

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        """Queue these jobs, drawing which of them are lost."""
        for pending in in_flight:
            if pending.reached_s is None:
                self._depart(pending)
            heapq.heappush(self._queue, _event(pending))

    def wait(self, until: float) -> list[PendingJob]:
        """Move the clock to the next jobs that end, or to `until`, and return those jobs."""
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

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        """Empty the queue."""
        self._train_all()  # a late client uploads all the same, and the ledger counts it
        self._queue = []

    def round_trip(
        self, client: int, request: EncodedPayload, answer: EncodedPayload
    ) -> tuple[float, float]:
        """When a request that is sent now reaches a client, and when its answer is back."""
        reached_s = _instant(self.now + self.links.download_s(client, _size(request)))
        return reached_s, _instant(reached_s + self.links.upload_s(client, _size(answer)))

    def has_first_weights(self, client: int) -> bool:
        """Every simulated client has the server's untrained model."""
        return True

    def hurry(self) -> None:
        """Nothing here waits."""

    def _depart(self, pending: PendingJob) -> None:
        job = pending.job
        resolved = self.resolved
        sent = resolved.capabilities.topology.downloaded(job.payload)
        download = self.links.download_s(job.client, _size(sent)) if sent else 0
        pending.reached_s = _instant(pending.sent_s + download)
        training = resolved.scenario.training
        examples = training.examples(int(resolved.roster.sizes[job.client, job.position]))
        chance = resolved.scenario.clients.dropout
        draw = address(resolved.seed, "dropout", job.client, job.round, job.repeat) / 2**63
        if draw < chance:
            pending.lost = True
            examples = round(examples * draw / chance)
        else:  # BatchNorm may leave out a row in each pass
            examples = max(0, examples - (training.steps or training.epochs))
        pending.due_s = _instant(pending.reached_s + self.links.train_s(job.client, examples))

    def _train_all(self) -> None:
        untrained = sorted(
            (pending for _, known, _, pending in self._queue if not known), key=lambda f: f.client
        )
        if not untrained:
            return
        for pending, reply in zip(untrained, self.train([f.job for f in untrained]), strict=True):
            assert pending.reached_s is not None
            size = _size(reply.payload) * pending.copies
            pending.reply = reply
            pending.left_s = _instant(
                pending.reached_s + self.links.train_s(pending.client, reply.trained)
            )
            upload = self.links.upload_s(pending.client, size) if size else 0
            pending.due_s = max(self.now, _instant(pending.left_s + upload))
        self._queue = sorted(_event(pending) for *_, pending in self._queue)


_TICK = 1e-9


def _instant(seconds: float) -> float:
    """To the nanosecond, so that times which are equal on paper are one instant."""
    return round(seconds, 9)


def _event(pending: PendingJob) -> tuple[float, bool, int, PendingJob]:
    return pending.due_s, pending.lost or pending.reply is not None, pending.client, pending


def _size(encoded: EncodedPayload) -> int:
    return sum(part.size for part in encoded.values())
