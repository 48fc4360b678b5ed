"""All clients in this process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedcl.client.examiner import Examiner, Legacy, Sitting
from fedcl.client.inspector import Inspector
from fedcl.client.messages import Exam, Grades, Inspection, Job, Reply, Usage
from fedcl.client.participant import ClientState
from fedcl.client.site import Site
from fedcl.client.store import ClientStore, Room
from fedcl.client.worker import Assignment, Done, Worker
from fedcl.core.machine import memory_bytes
from fedcl.data import Streams
from fedcl.server import Plan
from fedcl.server.added_outputs import pad
from fedcl.server.clock import VirtualCourier
from fedcl.server.runtime import Courier

EXAMINED_AT_ONCE = 256
"""How many clients' own models are fetched for scoring. All of them may not fit in memory."""


def build_worker(plan: Plan, streams: Streams, cohort: int | None) -> Worker:
    """A cohort of 1 asks for the reference path: torch's own layers, one client at a time."""
    scenario = plan.scenario
    site = Site(streams, plan.layout, scenario.training, plan.shared, reference=cohort == 1)
    parts = site, plan.strategy, plan.learner, scenario.compression, plan.keeps_weights, cohort
    evaluation = scenario.evaluation
    counts = "compute_efficiency" in evaluation.asked
    batches = evaluation.curve_batches if "learning_curve_area" in evaluation.asked else None
    if not counts and batches is None:
        return Worker(*parts)
    from fedcl.client.meter import MeteredWorker  # torch's counter imports Triton, which is slow

    return MeteredWorker(*parts, counts=counts, batches=batches, split=evaluation.split)


class LocalRuntime:
    def __init__(self, plan: Plan, streams: Streams, out: Path, cohort: int | None = None) -> None:
        self.cohort = cohort
        self.worker = build_worker(plan, streams, cohort)
        self.examiner = Examiner(self.worker, plan.scenario.evaluation.split)
        self.inspector = Inspector(self.worker, plan.scenario.evaluation.split)
        self.store = ClientStore(plan.layout.device, _room(plan), out / ".spill")
        self.courier: Courier = VirtualCourier(plan, self.train)

    def train(self, jobs: Sequence[Job]) -> list[Reply]:
        done = self._train([(job, self.store.get(job.client)) for job in jobs])
        for job, (_, state) in zip(jobs, done, strict=True):
            self.store.propose(job, state)
        return [reply for reply, _ in done]

    def settle(self, job: Job, accepted: bool) -> None:
        self.store.settle(job, accepted)

    def examine(self, exams: Sequence[Exam]) -> Grades:
        if all(exam.models == ("global",) for exam in exams):
            unused = ClientState()
            return self._score([(exam, unused) for exam in exams])
        parts, step = [], max(EXAMINED_AT_ONCE, self.worker.width * self.worker.lanes)
        for start in range(0, len(exams), step):
            some = exams[start : start + step]
            parts.append(self._score([(exam, self.store.get(exam.client)) for exam in some]))
        return Grades.join(parts)

    def inspect(self, inspections: Sequence[Inspection]) -> list[Usage | None]:
        return [self.inspector.usage(asked, self.store.get(asked.client)) for asked in inspections]

    def _train(self, assignments: Sequence[Assignment]) -> list[Done]:
        return self.worker.train(assignments)

    def _score(self, sittings: Sequence[Sitting]) -> Grades:
        return self.examiner.score(sittings)

    def legacies(self, begun: Sequence[int]) -> Iterator[tuple[int, Legacy]]:
        for client in self.store.clients():
            yield client, self.examiner.legacy(client, self.store.get(client), begun[client])

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        return self.store.snapshot()

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        self.store.restore(snapshot, files)
        if grown := snapshot.get("grown"):
            for client in self.store.clients():
                self.store.put(client, pad(self.store.get(client), grown))

    def close(self) -> None:
        self.store.close()

    def facts(self) -> dict[str, Any]:
        return {
            "runtime": "local",
            "threads": torch.get_num_threads(),
            "cohort": self.worker.width,
            "cohort_asked": self.cohort,
            "notes": self.worker.site.net.notes,
        }


def _room(plan: Plan) -> Room:
    device, asked = plan.layout.device, plan.scenario.clients.state_memory
    on_device = torch.cuda.mem_get_info(device)[1] // 4 if device.type == "cuda" else 0
    return Room(on_device, memory_bytes() // 4 if asked is None else int(asked))
