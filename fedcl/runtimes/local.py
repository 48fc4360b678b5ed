"""All clients in this process."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fedcl.client import messages
from fedcl.client.messages import (
    EncodedPayload,
    EvalRequest,
    EvalResults,
    Job,
    ResourceRequest,
    ResourceUsage,
)
from fedcl.client.secure import SecureClients
from fedcl.client.state import ClientState
from fedcl.client.store import ClientStore, MemoryLimits
from fedcl.client.worker import Assignment, Done
from fedcl.core.gpu import gpu_bytes
from fedcl.core.machine import memory_bytes
from fedcl.data import Streams
from fedcl.evaluation.evaluator import EvalAssignment, FinalModels
from fedcl.evaluation.population import PopulationRequest, PopulationScores
from fedcl.executor import ClientExecutor
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.added_outputs import pad
from fedcl.server.runtime import Arrivals, Runtime, RuntimeFacts
from fedcl.server.simulated_queue import SimulatedQueue
from fedcl.training.threads import cohort_width

SCORED_AT_ONCE = 256
"""How many clients' own models are fetched for scoring on a CPU. A GPU takes as many as fit."""


class LocalRuntime(Runtime):
    """Simulates every client in this process, on a simulated clock."""

    def __init__(
        self, resolved: ResolvedScenario, streams: Streams, out: Path, cohort: int | None = None
    ) -> None:
        self.cohort = cohort
        self.executor = ClientExecutor(resolved, streams, cohort)
        self.store = ClientStore(resolved.layout.device, _memory_limits(resolved), out / ".spill")
        self.queue = self._queue = SimulatedQueue(resolved, self.train)
        self.secure = SecureClients(resolved) if resolved.scenario.secure else None

    def train(self, jobs: Sequence[Job]) -> list[messages.Reply]:
        """Run these jobs. The states that they lead to are provisional until `settle`."""
        done = self._train([(job, self.store.get(job.client)) for job in jobs])
        for job, (_, state) in zip(jobs, done, strict=True):
            self.store.propose(job, state)
        replies = [reply for reply, _ in done]
        return list(map(self.secure.seal, jobs, replies)) if self.secure else replies

    def exchange(
        self, requests: Mapping[int, EncodedPayload], take: Callable[[int, EncodedPayload], None]
    ) -> Arrivals:
        assert self.secure is not None
        times = {}
        for client, request in requests.items():
            take(client, answer := self.secure.answer(client, request))
            times[client] = self._queue.round_trip(client, request, answer)
        self._queue.now = max(due_s for _, due_s in times.values())
        return dict(times)

    def settle(self, job: Job, accepted: bool) -> None:
        self.store.settle(job, accepted)
        if self.secure:
            self.secure.forget(job.client)

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        if all(request.models == ("global",) for request in requests):
            unused = ClientState()
            return self._score([(request, unused) for request in requests])
        worker = self.executor.worker
        device = self.store.device
        parts = []
        step = max(SCORED_AT_ONCE, worker.width * worker.threads)
        if device.type == "cuda":
            step = cohort_width(max(1, self.store.largest), device)
        for start in range(0, len(requests), step):
            some = requests[start : start + step]
            parts.append(self._score([(asked, self.store.get(asked.client)) for asked in some]))
        return EvalResults.join(parts)

    def score_population(self, request: PopulationRequest) -> PopulationScores | None:
        return self.executor.evaluator.score_population(request)

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        meter = self.executor.meter
        return [meter.usage(asked, self.store.get(asked.client)) for asked in requests]

    def _train(self, assignments: Sequence[Assignment]) -> list[Done]:
        return self.executor.train(assignments)

    def _score(self, assignments: Sequence[EvalAssignment]) -> EvalResults:
        return self.executor.evaluator.score(assignments)

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        for client in self.store.clients():
            state = self.store.get(client)
            yield client, self.executor.evaluator.final_models(client, state, begun[client])

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        return self.store.snapshot()

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        self.store.restore(snapshot, files)
        if grown := snapshot.get("grown"):
            for client in self.store.clients():
                self.store.put(client, pad(self.store.get(client), grown))

    def close(self) -> None:
        """Delete the client states that were spilled to disk."""
        self.store.close()

    def facts(self) -> RuntimeFacts:
        return {
            "runtime": "local",
            "threads": torch.get_num_threads(),
            "cohort": self.executor.worker.width,
            "cohort_asked": self.cohort,
            "notes": self.executor.context.net.notes,
        }


def _memory_limits(resolved: ResolvedScenario) -> MemoryLimits:
    device = resolved.layout.device
    asked = resolved.scenario.clients.state_memory
    on_device = gpu_bytes(device) // 4 if device.type == "cuda" else 0
    return MemoryLimits(on_device, memory_bytes() // 4 if asked is None else int(asked))
