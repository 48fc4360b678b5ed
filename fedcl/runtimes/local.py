"""All clients in this process."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedcl.client.messages import (
    EvalRequest,
    EvalResults,
    Job,
    Reply,
    ResourceRequest,
    ResourceUsage,
)
from fedcl.client.round import ClientState
from fedcl.client.store import ClientStore, MemoryLimits
from fedcl.client.worker import Assignment, Done, Worker
from fedcl.core.machine import memory_bytes
from fedcl.data import Streams
from fedcl.evaluation.evaluator import EvalAssignment, Evaluator, FinalModels
from fedcl.evaluation.resources import ResourceMeter
from fedcl.methods.context import ClientContext
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.added_outputs import pad
from fedcl.server.runtime import JobQueue
from fedcl.server.simulated_queue import SimulatedQueue

SCORED_AT_ONCE = 256
"""How many clients' own models are fetched for scoring. All of them may not fit in memory."""


def build_worker(resolved: ResolvedScenario, streams: Streams, cohort: int | None) -> Worker:
    """A cohort of 1 asks for the reference path: torch's own layers, one client at a time."""
    scenario = resolved.scenario
    site = ClientContext(
        streams, resolved.layout, scenario.training, resolved.shared, reference=cohort == 1
    )
    parts = (
        site,
        resolved.strategy,
        resolved.learner,
        scenario.compression,
        resolved.keeps_weights,
        cohort,
    )
    evaluation = scenario.evaluation
    counts = "compute_efficiency" in evaluation.asked
    batches = evaluation.curve_batches if "learning_curve_area" in evaluation.asked else None
    if not counts and batches is None:
        return Worker(*parts)
    from fedcl.evaluation.operations import (
        MeteredWorker,  # torch's counter imports Triton, which is slow
    )

    return MeteredWorker(*parts, counts=counts, batches=batches, split=evaluation.split)


class LocalRuntime:
    def __init__(
        self, resolved: ResolvedScenario, streams: Streams, out: Path, cohort: int | None = None
    ) -> None:
        self.cohort = cohort
        self.worker = build_worker(resolved, streams, cohort)
        self.evaluator = Evaluator(self.worker, resolved.scenario.evaluation.split)
        self.meter = ResourceMeter(self.worker, resolved.scenario.evaluation.split)
        self.store = ClientStore(resolved.layout.device, _room(resolved), out / ".spill")
        self.queue: JobQueue = SimulatedQueue(resolved, self.train)

    def train(self, jobs: Sequence[Job]) -> list[Reply]:
        done = self._train([(job, self.store.get(job.client)) for job in jobs])
        for job, (_, state) in zip(jobs, done, strict=True):
            self.store.propose(job, state)
        return [reply for reply, _ in done]

    def settle(self, job: Job, accepted: bool) -> None:
        self.store.settle(job, accepted)

    def examine(self, requests: Sequence[EvalRequest]) -> EvalResults:
        if all(request.models == ("global",) for request in requests):
            unused = ClientState()
            return self._score([(request, unused) for request in requests])
        parts, step = [], max(SCORED_AT_ONCE, self.worker.width * self.worker.threads)
        for start in range(0, len(requests), step):
            some = requests[start : start + step]
            parts.append(
                self._score([(request, self.store.get(request.client)) for request in some])
            )
        return EvalResults.join(parts)

    def inspect(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        return [self.meter.usage(asked, self.store.get(asked.client)) for asked in requests]

    def _train(self, assignments: Sequence[Assignment]) -> list[Done]:
        return self.worker.train(assignments)

    def _score(self, assignments: Sequence[EvalAssignment]) -> EvalResults:
        return self.evaluator.score(assignments)

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        for client in self.store.clients():
            yield client, self.evaluator.final_models(client, self.store.get(client), begun[client])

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
            "notes": self.worker.context.net.notes,
        }


def _room(resolved: ResolvedScenario) -> MemoryLimits:
    device, asked = resolved.layout.device, resolved.scenario.clients.state_memory
    on_device = torch.cuda.mem_get_info(device)[1] // 4 if device.type == "cuda" else 0
    return MemoryLimits(on_device, memory_bytes() // 4 if asked is None else int(asked))
