"""Clients at other sites. Their data, their state and their own models stay there."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedcl.client.messages import EvalRequest, EvalResults, Job, ResourceRequest, ResourceUsage
from fedcl.core.tensors import Tensors
from fedcl.evaluation.evaluator import FinalModels
from fedcl.network import Compute, Network
from fedcl.runtimes.remote.protocol import (
    MeasureReply,
    MeasureRequest,
    Packet,
    Receipt,
    ScoreRequest,
    Shutdown,
    pack_weights,
)
from fedcl.runtimes.remote.queue import RemoteQueue
from fedcl.runtimes.remote.router import NodeRouter, Request
from fedcl.runtimes.remote.state_versions import StateVersions
from fedcl.runtimes.remote.validation import read_scores
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import JobQueue


class RemoteRuntime:
    def __init__(self, resolved: ResolvedScenario, router: NodeRouter, timeout_s: float) -> None:
        self.resolved, self.router, self.versions = resolved, router, StateVersions()
        self._queue = RemoteQueue(resolved, router, self.versions)
        self.queue: JobQueue = self._queue
        # Where rounds have a deadline, a site that is there but slow cannot hold up the rest.
        self._longest_s = max(resolved.rules.deadline_s, timeout_s)

    def settle(self, job: Job, accepted: bool) -> None:
        self._queue.forget(job)
        if accepted:
            self.versions.accepted[job.client] = job.serial

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        packed, sent = _packed_models(requests), []
        for asked in requests:
            header = ScoreRequest(start=self.versions.accepted.get(asked.client), request=asked)
            read = partial(read_scores, self.resolved, asked)
            sent.append(Request(asked.client, Packet(header, packed[id(asked.weights)]), read))
        self._complete(sent)
        return EvalResults.join([request.result or EvalResults([[]], []) for request in sent])

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        # A run that waits for no scores at a task's end does not wait for sizes either.
        skipped = self.router.busy if self.resolved.scenario.evaluation.every == "end" else set()
        packed, sent = _packed_models(requests), []
        for asked in requests:
            header = MeasureRequest(start=self.versions.accepted.get(asked.client), request=asked)
            sent.append(Request(asked.client, Packet(header, packed[id(asked.weights)]), _usage))
        self._complete([request for request in sent if request.client not in skipped])
        return [request.result for request in sent]

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        return iter(())

    def dismiss(self, clients: Iterable[int], weights: Tensors, begun: Sequence[int]) -> list[int]:
        """Tell these sites that the run is finished. Returns those that have saved their models."""
        parts, accepted = pack_weights(weights), self.versions.accepted
        headers = {c: Shutdown(start=accepted.get(c), begun=begun[c]) for c in clients}
        requests = [
            Request(c, Packet(header, parts), partial(self._receipt, c))
            for c, header in headers.items()
        ]
        self._complete(requests)
        return [request.client for request in requests if request.result]

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        self.versions.mark()
        return {"checkpoints": self.versions.checkpoints, "wire": dict(self.router.wire)}, {}

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        self.versions.checkpoints = snapshot["checkpoints"]
        self.versions.accepted = dict(snapshot["checkpoints"][-1])
        self.router.wire.update(snapshot["wire"])

    def facts(self) -> dict[str, Any]:
        scenario = self.resolved.scenario
        simulated = {
            "network": scenario.network != Network(),
            "clients.compute": scenario.clients.compute != Compute(),
            "clients.dropout": scenario.clients.dropout > 0,
        }
        keys = ", ".join(key for key, given in simulated.items() if given)
        notes = [f"Real sites run on the real clock, so these do not apply: {keys}."]
        return {
            "runtime": self.router.transport.name,
            "wire": dict(self.router.wire),
            "notes": notes if keys else [],
        }

    def _complete(self, requests: list[Request]) -> None:
        for request in requests:
            self.router.post(request)
        self.router.wait(lambda: all(e.ended_at is not None for e in requests), self._longest_s)
        if late := [request for request in requests if request.ended_at is None]:
            who = self.router.label(request.client for request in late)
            self.router.note(f"No answer in {self._longest_s:g} s from {who}.")
            for request in late:
                self.router.withdraw(request)

    def _receipt(self, client: int, packet: Packet) -> bool:
        self.router.release(client)
        return isinstance(packet.header, Receipt)


def _packed_models(
    requests: Sequence[EvalRequest | ResourceRequest],
) -> dict[int, dict[str, bytes]]:
    """The bytes of each distinct model in the requests, by the model's `id`."""
    models = {id(request.weights): request.weights for request in requests}
    return {key: pack_weights(weights) for key, weights in models.items()}


def _usage(packet: Packet) -> ResourceUsage:
    if not isinstance(packet.header, MeasureReply):
        raise ValueError("it does not answer an inspection")
    return packet.header.usage
