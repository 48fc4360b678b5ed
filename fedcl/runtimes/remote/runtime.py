"""Clients at other sites. Their data, their state and their own models stay there."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedcl.client.examiner import Legacy
from fedcl.client.messages import Exam, Grades, Inspection, Job, Usage
from fedcl.core.tensors import Tensors
from fedcl.network import Compute, Network
from fedcl.runtimes.remote.courier import RealCourier
from fedcl.runtimes.remote.grades import read_grades
from fedcl.runtimes.remote.letters import (
    Farewell,
    Letter,
    Measure,
    Measured,
    Questions,
    Receipt,
    pack_weights,
)
from fedcl.runtimes.remote.lineage import Lineage
from fedcl.runtimes.remote.switchboard import Errand, Switchboard
from fedcl.server import Plan
from fedcl.server.runtime import Courier


class RemoteRuntime:
    def __init__(self, plan: Plan, board: Switchboard, timeout_s: float) -> None:
        self.plan, self.board, self.lineage = plan, board, Lineage()
        self._courier = RealCourier(plan, board, self.lineage)
        self.courier: Courier = self._courier
        # Where rounds have a deadline, a site that is there but slow cannot hold up the rest.
        self._longest_s = max(plan.rules.deadline_s, timeout_s)

    def settle(self, job: Job, accepted: bool) -> None:
        self._courier.forget(job)
        if accepted:
            self.lineage.accepted[job.client] = job.serial

    def examine(self, exams: Sequence[Exam]) -> Grades:
        models = {id(exam.weights): exam.weights for exam in exams}
        packed = {key: pack_weights(weights) for key, weights in models.items()}
        errands = []
        for exam in exams:
            asked = Questions(
                start=self.lineage.accepted.get(exam.client), begun=exam.begun, upto=exam.upto,
                models=exam.models, met=exam.met, tallied=exam.tallied,
            )  # fmt: skip
            read = partial(read_grades, self.plan, exam)
            errands.append(Errand(exam.client, Letter(asked, packed[id(exam.weights)]), read))
        self._complete(errands)
        return Grades.join([errand.result or Grades([[]], []) for errand in errands])

    def inspect(self, inspections: Sequence[Inspection]) -> list[Usage | None]:
        # A run that waits for no scores at a task's end does not wait for sizes either.
        skipped = self.board.busy if self.plan.scenario.evaluation.every == "end" else set()
        models = {id(asked.weights): asked.weights for asked in inspections}
        packed = {key: pack_weights(weights) for key, weights in models.items()}
        errands = []
        for asked in inspections:
            start = self.lineage.accepted.get(asked.client)
            header = Measure(start=start, position=asked.position, model=asked.model)
            errands.append(Errand(asked.client, Letter(header, packed[id(asked.weights)]), _usage))
        self._complete([errand for errand in errands if errand.client not in skipped])
        return [errand.result for errand in errands]

    def legacies(self, begun: Sequence[int]) -> Iterator[tuple[int, Legacy]]:
        return iter(())

    def dismiss(self, clients: Iterable[int], weights: Tensors, begun: Sequence[int]) -> list[int]:
        """Tell these sites that the run is finished. Returns those that have saved their models."""
        parts, accepted = pack_weights(weights), self.lineage.accepted
        farewells = {c: Farewell(start=accepted.get(c), begun=begun[c]) for c in clients}
        errands = [
            Errand(c, Letter(farewell, parts), partial(self._receipt, c))
            for c, farewell in farewells.items()
        ]
        self._complete(errands)
        return [errand.client for errand in errands if errand.result]

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        self.lineage.mark()
        return {"checkpoints": self.lineage.checkpoints, "wire": dict(self.board.wire)}, {}

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        self.lineage.checkpoints = snapshot["checkpoints"]
        self.lineage.accepted = dict(snapshot["checkpoints"][-1])
        self.board.wire.update(snapshot["wire"])

    def facts(self) -> dict[str, Any]:
        scenario = self.plan.scenario
        simulated = {
            "network": scenario.network != Network(),
            "clients.compute": scenario.clients.compute != Compute(),
            "clients.dropout": scenario.clients.dropout > 0,
        }
        keys = ", ".join(key for key, given in simulated.items() if given)
        notes = [f"Real sites run on the real clock, so these do not apply: {keys}."]
        return {
            "runtime": self.board.line.name,
            "wire": dict(self.board.wire),
            "notes": notes if keys else [],
        }

    def _complete(self, errands: list[Errand]) -> None:
        for errand in errands:
            self.board.post(errand)
        self.board.wait(lambda: all(e.ended_at is not None for e in errands), self._longest_s)
        if late := [errand for errand in errands if errand.ended_at is None]:
            who = self.board.label(errand.client for errand in late)
            self.board.note(f"No answer in {self._longest_s:g} s from {who}.")
            for errand in late:
                self.board.withdraw(errand)

    def _receipt(self, client: int, letter: Letter) -> bool:
        self.board.release(client)
        return isinstance(letter.header, Receipt)


def _usage(letter: Letter) -> Usage:
    if not isinstance(letter.header, Measured):
        raise ValueError("it does not answer an inspection")
    return letter.header.usage
