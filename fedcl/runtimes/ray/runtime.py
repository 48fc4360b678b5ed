"""The local runtime, with its training and scoring done by Ray's workers."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedcl.client.messages import EvalResults, TaskScore
from fedcl.client.worker import Assignment, Done
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.data import Streams
from fedcl.evaluation.evaluator import EvalAssignment
from fedcl.objectives.final import FinalCounts
from fedcl.runtimes.local import LocalRuntime
from fedcl.runtimes.ray import own_code
from fedcl.runtimes.ray.actor import TYPES, ActorConfig
from fedcl.runtimes.ray.pool import ActorPool
from fedcl.runtimes.ray.session import RaySession
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import RuntimeFacts


class RayRuntime(LocalRuntime):
    """Trains and scores clients on Ray actors, and keeps their states in this process.

    Client c belongs to share c mod the number of workers.
    """

    def __init__(
        self,
        resolved: ResolvedScenario,
        streams: Streams,
        out: Path,
        cohort: int | None,
        session: RaySession,
        *,
        note: Callable[[str], None],
    ) -> None:
        super().__init__(resolved, streams, out, cohort)
        self.device = resolved.layout.device
        self.threads = session.options.threads
        self.shares, gpus = session.size_pool(resolved.clients, self.device.type == "cuda", note)
        config = ActorConfig(
            release=version("fedcl"),
            scenario=resolved.scenario.model_dump(mode="json"),
            sources=own_code.gather(resolved.scenario.base),
            files=resolved.catalog.record["files"],
            environment=session.environment,
            device="cuda" if gpus else "cpu",
            threads=self.threads,
            cohort=cohort,
            agreed=streams.agreed,
            gpu_share=float(gpus),
        )
        self.pool = ActorPool(session, self.shares, gpus, json.dumps(asdict(config)), note)
        self.width = self.executor.worker.width

    def start(self) -> None:
        """Wait for the workers, so that one that cannot start stops the run before any training."""
        answers = self.pool.ask("width", dict.fromkeys(range(self.shares), archive.to_bytes(None)))
        try:
            self.width = min(self._read(answer) for answer in answers.values())
        except RunError as error:
            raise InputError(str(error)) from None

    def _train(self, assignments: Sequence[Assignment]) -> list[Done]:
        done: dict[int, Done] = {}
        for places, results in self._spread("train", assignments):
            done.update(zip(places, results, strict=True))
        return [done[place] for place in range(len(assignments))]

    def _score(self, assignments: Sequence[EvalAssignment]) -> EvalResults:
        scores: dict[int, list[TaskScore]] = {}
        counts: list[FinalCounts] = []
        for places, results in self._spread("score", assignments):
            scores.update(zip(places, results.scores, strict=True))
            counts += results.counts
        return EvalResults([scores[place] for place in range(len(assignments))], counts)

    def _spread(
        self, operation: str, items: Sequence[Assignment | EvalAssignment]
    ) -> list[tuple[list[int], Any]]:
        """For each share, the places of its items and its worker's result."""
        places: dict[int, list[int]] = defaultdict(list)
        for place, (message, _) in enumerate(items):
            places[message.client % self.shares].append(place)
        # One archive for each share, so that the model that its clients are all sent goes once.
        requests = {
            s: archive.to_bytes([items[p] for p in share_places])
            for s, share_places in places.items()
        }
        answers = self.pool.ask(operation, requests)
        return [(places[share], self._read(answers[share])) for share in sorted(answers)]

    def _read(self, answer: bytes) -> Any:
        tree = archive.from_bytes(answer, TYPES, self.device)
        if "error" in tree:
            raise RunError(f"on a Ray worker: {tree['error']}")
        return tree["result"]

    def facts(self) -> RuntimeFacts:
        return super().facts() | {
            "runtime": "ray",
            "cohort": self.width,
            "workers": self.shares,
            "worker_threads": self.threads,
            "worker_gpus": self.pool.gpus,
            "workers_replaced": self.pool.deaths,
        }
