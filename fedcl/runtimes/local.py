"""All clients in this process."""

from collections.abc import Iterator, Sequence
from typing import Any

from fedcl.client.examiner import Examiner, Legacy
from fedcl.client.messages import Exam, Job, Reply, Score
from fedcl.client.site import Site
from fedcl.client.store import ClientStore
from fedcl.client.worker import Worker
from fedcl.data import Streams
from fedcl.server import Plan
from fedcl.server.clock import VirtualCourier
from fedcl.server.runtime import Courier


def build_worker(plan: Plan, streams: Streams, cohort: int | None) -> Worker:
    """A cohort of 1 asks for the reference path: torch's own layers, one client at a time."""
    scenario = plan.scenario
    site = Site(streams, plan.layout, scenario.training, plan.shared, reference=cohort == 1)
    return Worker(
        site, plan.strategy, plan.learner, scenario.compression, plan.keeps_weights, cohort
    )


class LocalRuntime:
    def __init__(self, plan: Plan, streams: Streams, cohort: int | None = None) -> None:
        self.worker = build_worker(plan, streams, cohort)
        self.examiner = Examiner(self.worker, plan.scenario.evaluation.split)
        self.store = ClientStore()
        self.courier: Courier = VirtualCourier(plan, self.train)

    def train(self, jobs: Sequence[Job]) -> list[Reply]:
        done = self.worker.train([(job, self.store.get(job.client)) for job in jobs])
        for job, (_, state) in zip(jobs, done, strict=True):
            self.store.propose(job, state)
        return [reply for reply, _ in done]

    def settle(self, job: Job, accepted: bool) -> None:
        self.store.settle(job, accepted)

    def examine(self, exams: Sequence[Exam]) -> list[list[Score]]:
        return self.examiner.score([(exam, self.store.get(exam.client)) for exam in exams])

    def legacies(self) -> Iterator[tuple[int, Legacy]]:
        return ((c, self.examiner.legacy(c, self.store.get(c))) for c in self.store.clients())

    def snapshot(self) -> Any:
        return self.store.snapshot()

    def restore(self, snapshot: Any) -> None:
        self.store.restore(snapshot)

    def facts(self) -> dict[str, Any]:
        obstacle = self.worker.site.net.obstacle
        notes = [f"Clients are trained one at a time, because {obstacle}."] if obstacle else []
        return {"runtime": "local", "cohort": self.worker.width, "notes": notes}
