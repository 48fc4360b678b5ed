"""The local runtime, with its training and scoring done by Ray's workers."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedcl.client.examiner import Sitting
from fedcl.client.messages import Grades, Score, Tally
from fedcl.client.worker import Assignment, Done
from fedcl.core import archive
from fedcl.core.errors import InputError, RunError
from fedcl.data import Streams
from fedcl.runtimes.local import LocalRuntime
from fedcl.runtimes.ray import owncode
from fedcl.runtimes.ray.actor import TYPES, Brief
from fedcl.runtimes.ray.crew import Crew
from fedcl.runtimes.ray.session import Session
from fedcl.server import Plan


class RayRuntime(LocalRuntime):
    """Client c belongs to share c mod the number of workers. Its state stays in this process."""

    def __init__(
        self,
        plan: Plan,
        streams: Streams,
        out: Path,
        cohort: int | None,
        session: Session,
        note: Callable[[str], None],
    ) -> None:
        super().__init__(plan, streams, out, cohort)
        self.device, self.threads = plan.layout.device, session.options.threads
        self.shares, gpus = session.divide(plan.clients, self.device.type == "cuda", note)
        brief = Brief(
            version("fedcl"), plan.scenario.model_dump(mode="json"),
            owncode.gather(plan.scenario.base), plan.catalog.record["files"], session.surroundings,
            "cuda" if gpus else "cpu", self.threads, cohort, plan.catalog.record.get("agreement"),
        )  # fmt: skip
        self.crew = Crew(session, self.shares, gpus, json.dumps(asdict(brief)), note)
        self.width = self.worker.width

    def start(self) -> None:
        """Wait for the workers, so that one that cannot begin refuses the run before it has."""
        answers = self.crew.ask("width", dict.fromkeys(range(self.shares), archive.to_bytes(None)))
        try:
            self.width = min(self._read(answer) for answer in answers.values())
        except RunError as error:
            raise InputError(str(error)) from None

    def _train(self, assignments: Sequence[Assignment]) -> list[Done]:
        done: dict[int, Done] = {}
        for places, results in self._spread("train", assignments):
            done.update(zip(places, results, strict=True))
        return [done[place] for place in range(len(assignments))]

    def _score(self, sittings: Sequence[Sitting]) -> Grades:
        scores: dict[int, list[Score]] = {}
        tallies: list[Tally] = []
        for places, grades in self._spread("score", sittings):
            scores.update(zip(places, grades.scores, strict=True))
            tallies += grades.tallies
        return Grades([scores[place] for place in range(len(sittings))], tallies)

    def _spread(
        self, verb: str, items: Sequence[Assignment | Sitting]
    ) -> list[tuple[list[int], Any]]:
        """For each share, the places of its items and its worker's result."""
        places: dict[int, list[int]] = defaultdict(list)
        for place, (message, _) in enumerate(items):
            places[message.client % self.shares].append(place)
        # One archive for each share, so that the model that its clients are all sent goes once.
        requests = {s: archive.to_bytes([items[p] for p in own]) for s, own in places.items()}
        answers = self.crew.ask(verb, requests)
        return [(places[share], self._read(answers[share])) for share in sorted(answers)]

    def _read(self, answer: bytes) -> Any:
        tree = archive.from_bytes(answer, TYPES, self.device)
        if "error" in tree:
            raise RunError(f"on a Ray worker: {tree['error']}")
        return tree["result"]

    def facts(self) -> dict[str, Any]:
        return super().facts() | {
            "runtime": "ray",
            "cohort": self.width,
            "workers": self.shares,
            "worker_threads": self.threads,
            "worker_gpus": self.crew.gpus,
            "workers_replaced": self.crew.deaths,
        }
