"""Clients at other sites. Their data, their state and their own models stay there."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord

from fedcl.client.messages import EvalRequest, EvalResults, Job, ResourceRequest, ResourceUsage
from fedcl.core.tensors import Tensors
from fedcl.evaluation.evaluator import FinalModels
from fedcl.network import Compute, Network
from fedcl.runtimes.remote import protocol
from fedcl.runtimes.remote.protocol import Packet, pack_weights
from fedcl.runtimes.remote.queue import RemoteQueue, StateVersions
from fedcl.runtimes.remote.router import NodeRouter, Request
from fedcl.runtimes.remote.validation import read_scores
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import Runtime


class RemoteRuntime(Runtime):
    """The `Runtime` of a run with real sites. It turns the coordinator's calls into requests."""

    def __init__(self, resolved: ResolvedScenario, router: NodeRouter, timeout_s: float) -> None:
        self.resolved, self.router, self.versions = resolved, router, StateVersions()
        self.queue = self._queue = RemoteQueue(resolved, router, self.versions)
        # Where rounds have a deadline, a site that is there but slow cannot hold up the rest.
        self._longest_s = max(resolved.rules.deadline_s, timeout_s)

    def settle(self, job: Job, accepted: bool) -> None:
        self._queue.forget(job)
        if accepted:
            self.versions.accepted[job.client] = job.serial

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        packed, accepted, sent = _packed_models(requests), self.versions.accepted, []
        for asked in requests:
            header = protocol.ScoreRequest(start=accepted.get(asked.client), request=asked)
            read = partial(read_scores, self.resolved, asked)
            sent.append(Request(asked.client, Packet(header, packed[id(asked.weights)]), read))
        self._complete(sent)
        return EvalResults.join([request.result or EvalResults([[]], []) for request in sent])

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        # A run that waits for no scores at a task's end does not wait for sizes either.
        skipped = self.router.busy if self.resolved.scenario.evaluation.every == "end" else set()
        packed, accepted, sent = _packed_models(requests), self.versions.accepted, []
        for asked in requests:
            header = protocol.MeasureRequest(start=accepted.get(asked.client), request=asked)
            sent.append(Request(asked.client, Packet(header, packed[id(asked.weights)]), _usage))
        self._complete([request for request in sent if request.client not in skipped])
        return [request.result for request in sent]

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        return iter(())

    def shut_down(self, clients: list[int], weights: Tensors, begun: Sequence[int]) -> list[int]:
        """Tell these sites that the run is finished. Returns those that saved their models."""
        parts, accepted, requests = pack_weights(weights), self.versions.accepted, []
        for client in clients:
            header = protocol.Shutdown(start=accepted.get(client), begun=begun[client])
            requests.append(Request(client, Packet(header, parts), partial(self._receipt, client)))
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
        self.router.wait(lambda: all(r.ended_at is not None for r in requests), self._longest_s)
        if late := [request for request in requests if request.ended_at is None]:
            who = self.router.label(request.client for request in late)
            self.router.note(f"No answer in {self._longest_s:g} s from {who}.")
            for request in late:
                self.router.withdraw(request)

    def _receipt(self, client: int, packet: Packet) -> bool:
        self.router.release(client)
        return isinstance(packet.header, protocol.Receipt)


def _packed_models(
    requests: Sequence[EvalRequest | ResourceRequest],
) -> dict[int, dict[str, ArrayRecord]]:
    """The record of each distinct model in the requests, by the model's `id`."""
    models = {id(request.weights): request.weights for request in requests}
    return {key: pack_weights(weights) for key, weights in models.items()}


def _usage(packet: Packet) -> ResourceUsage:
    return packet.expect(protocol.MeasureReply).usage
