"""Clients at other sites. Their data, their state and their own models stay there."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fedcl.client.messages import (
    EncodedPayload,
    EvalRequest,
    EvalResults,
    Job,
    ResourceRequest,
    ResourceUsage,
)
from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.evaluation.evaluator import FinalModels
from fedcl.network import Compute, Network
from fedcl.network.records import to_record
from fedcl.privacy.secure.messages import RANGES
from fedcl.results.events import read_events
from fedcl.results.record import SitesRecord
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.runtime import Arrivals, RoundAbandoned, Runtime, RuntimeFacts, Sites
from fedcl.server.state import CoordinatorState
from fedcl.sites import protocol
from fedcl.sites.global_model import ModelPacker
from fedcl.sites.protocol import Packet
from fedcl.sites.server.attendance import Attendance, Membership
from fedcl.sites.server.queue import RemoteQueue
from fedcl.sites.server.router import NodeRouter, Request
from fedcl.sites.server.validation import read_scores
from fedcl.sites.server.versions import StateVersions

MOST_EVENTS = 2000
"""The summary holds the latest events. `events.csv` holds them all."""
REPLAYS = 3
"""How often a round is played again because sites fell silent in its secure sum."""


class RemoteRuntime(Runtime, Sites):
    """The `Runtime` of a run with real sites. It turns the coordinator's calls into requests."""

    def __init__(
        self,
        resolved: ResolvedScenario,
        router: NodeRouter,
        admission: Membership,
        timeout_s: float,
        extends: bool,
    ) -> None:
        self.resolved = resolved
        self.router = router
        self.versions = StateVersions()
        self.attendance = Attendance(resolved, router, admission, self.versions)
        self.queue = self._queue = RemoteQueue(self.attendance)
        self.sites = self
        self._extends = extends
        self._state: CoordinatorState | None = None
        """The coordinator's, once a round has been opened."""
        self._replays = Counter[int]()
        self._fresh_starts = Counter[int]()
        # Where rounds have a deadline, a site that is there but slow cannot hold up the rest.
        self._longest_s = max(resolved.rules.deadline_s, timeout_s)

    @property
    def sizes(self) -> Indices:
        return self.attendance.admission.sizes

    def replan(self, resolved: ResolvedScenario) -> None:
        self.resolved = resolved
        self.attendance.resolved = resolved

    def open_round(self, state: CoordinatorState) -> None:
        self.router.monitor.round = state.round
        self._state = state
        afresh = self.attendance.open_round(state)
        self._fresh_starts.update(afresh)
        for pending in [pending for pending in state.in_flight if pending.client in afresh]:
            self._queue.forget(pending.job)
            state.in_flight.remove(pending)
        self.versions.at_round_start = dict(self.versions.accepted)
        self._queue.open_round()

    def close_round(self, state: CoordinatorState) -> None:
        self.router.monitor.round = state.round
        queue = self._queue
        missed = (self.attendance.absent_at_start | queue.lost) - queue.answered
        self.attendance.close_round(state.round, missed)

    def undo_round(self) -> None:
        self._queue.forget_all()
        self.versions.accepted = dict(self.versions.at_round_start)

    def play_again(self) -> None:
        self._replays[self.router.monitor.round] += 1
        if self._replays[self.router.monitor.round] <= REPLAYS:
            raise RoundAbandoned

    def fresh_starts(self) -> Mapping[int, int]:
        return self._fresh_starts

    def has_quorum(self) -> bool:
        return self.attendance.has_quorum

    def await_quorum(self) -> None:
        self.attendance.await_quorum()

    def record(self) -> SitesRecord:
        names = self.resolved.roster.names
        monitor = self.router.monitor
        return {
            "absent": {str(names[c]): spans for c, spans in sorted(self.attendance.missed.items())},
            "retired": sorted(monitor.retired),
            "events": read_events(monitor.folder.path)[-MOST_EVENTS:],
        }

    def settle(self, job: Job, accepted: bool) -> None:
        self._queue.forget(job)
        if accepted:
            self.versions.accepted[job.client] = job.serial

    def exchange(
        self, requests: Mapping[int, EncodedPayload], take: Callable[[int, EncodedPayload], None]
    ) -> Arrivals:
        arrivals: Arrivals = dict.fromkeys(requests, (None, None))

        def read(client: int, packet: Packet) -> None:
            packet.expect(protocol.SumReply)
            take(client, packet.payload(torch.device("cpu")))
            arrivals[client] = None, self._queue.now

        sent = []
        for client, payload in requests.items():
            header = protocol.UploadRequest() if RANGES in payload else protocol.SumRequest()
            packet = Packet(header, {name: to_record(part) for name, part in payload.items()})
            sent.append(Request(client, packet, partial(read, client)))
        self._await(self._post(sent), self.attendance.wait)
        return arrivals

    def evaluate(self, requests: Sequence[EvalRequest]) -> EvalResults:
        return self.collect_scores(self.ask_for_scores(requests))

    def ask_for_scores(self, requests: Sequence[EvalRequest]) -> list[Request]:
        """The first half of `evaluate`, for a caller that carries the messages itself."""
        packers = self._packers(requests)
        sent = []
        for asked in requests:
            start = self.versions.accepted.get(asked.client)
            parts = packers[id(asked.weights)].parts(asked.client, has_state=start is not None)
            packet = Packet(protocol.ScoreRequest(start=start, request=asked), parts)
            read = partial(read_scores, self.resolved, asked)
            rows = int(self.sizes[asked.client, : asked.upto].sum())
            sent.append(Request(asked.client, packet, read, rows))
        return self._post(sent)

    def collect_scores(self, sent: list[Request], needs_quorum: bool = True) -> EvalResults:
        """The second half of `evaluate`."""
        self._await(sent, self.attendance.wait if needs_quorum else self.router.wait)
        return EvalResults.join([request.result or EvalResults([[]], []) for request in sent])

    def measure(self, requests: Sequence[ResourceRequest]) -> list[ResourceUsage | None]:
        # A run that waits for no scores at a task's end does not wait for sizes either.
        skipped = self.router.busy if self.resolved.scenario.evaluation.every == "end" else set()
        packers = self._packers(requests)
        sent = []
        for asked in requests:
            start = self.versions.accepted.get(asked.client)
            parts = packers[id(asked.weights)].parts(asked.client, has_state=start is not None)
            packet = Packet(protocol.MeasureRequest(start=start, request=asked), parts)
            sent.append(Request(asked.client, packet, _usage))
        asked_for = [request for request in sent if request.client not in skipped]
        self._await(self._post(asked_for), self.attendance.wait)
        return [request.result for request in sent]

    def final_models(self, begun: Sequence[int]) -> Iterator[tuple[int, FinalModels]]:
        return iter(())

    def try_models(
        self, clients: list[int], weights: Tensors, begun: Sequence[int]
    ) -> dict[int, protocol.Receipt]:
        """Ask these sites what they would make of the final models. Returns their answers."""
        return self._offer(protocol.ModelTrial, clients, weights, begun)

    def shut_down(
        self, clients: list[int], weights: Tensors, begun: Sequence[int], *, outvoted: bool
    ) -> dict[int, protocol.Receipt]:
        """Tell these sites that the run is finished. Returns the receipts for their models."""
        return self._offer(partial(protocol.Shutdown, outvoted=outvoted), clients, weights, begun)

    def snapshot(self) -> tuple[dict[str, Any], dict[str, Path]]:
        self.versions.mark()
        return {
            "checkpoints": self.versions.checkpoints,
            "endings": self.versions.endings,
            "wire": dict(self.router.link.wire),
            "missed": self.attendance.missed,
            "pace": self._queue.screen.pace,
            "fresh_starts": dict(self._fresh_starts),
        }, {}

    def restore(self, snapshot: dict[str, Any], files: Path) -> None:
        self.versions.checkpoints = snapshot["checkpoints"]
        self.versions.accepted = dict(snapshot["checkpoints"][-1])
        self.versions.endings = [*snapshot["endings"]]
        if self._extends:
            self.versions.endings.append(dict(self.versions.accepted))
        self.router.link.wire.update(snapshot["wire"])
        self.attendance.missed = snapshot["missed"]
        self._queue.screen.pace = snapshot["pace"]
        self._fresh_starts = Counter(snapshot["fresh_starts"])

    def facts(self) -> RuntimeFacts:
        scenario = self.resolved.scenario
        simulated = {
            "network": scenario.network != Network(),
            "clients.compute": scenario.clients.compute != Compute(),
            "clients.dropout": scenario.clients.dropout > 0,
        }
        keys = ", ".join(key for key, given in simulated.items() if given)
        notes = [f"Real sites run on the real clock, so these do not apply: {keys}."]
        return {
            "runtime": self.router.link.name,
            "wire": dict(self.router.link.wire),
            "notes": notes if keys else [],
        }

    def _offer(
        self,
        kind: Callable[..., protocol.ModelOffer],
        clients: list[int],
        weights: Tensors,
        begun: Sequence[int],
    ) -> dict[int, protocol.Receipt]:
        packer = self._packer(weights)
        lacking = self.attendance.lacking_state()
        requests = []
        for client in clients:
            start = None if client in lacking else self.versions.accepted.get(client)
            header = kind(start=start, begun=begun[client], rounds=self.resolved.rounds)
            parts = packer.parts(client, has_state=start is not None)
            read = partial(self._receipt, client, header)
            rows = int(self.sizes[client].sum())  # The site scores the models on all its tasks.
            requests.append(Request(client, Packet(header, parts), read, rows))
        self._await(self._post(requests), self.router.wait)
        return {request.client: request.result for request in requests if request.result}

    def _packer(self, weights: Tensors) -> ModelPacker:
        broadcast = self._state.broadcast if self._state else None
        return ModelPacker(self.resolved, weights, broadcast, self._queue.has_first_weights)

    def _packers(self, requests: Sequence[EvalRequest | ResourceRequest]) -> dict[int, ModelPacker]:
        """One for each distinct model in the requests, by the model's `id`."""
        models = {id(request.weights): request.weights for request in requests}
        return {key: self._packer(weights) for key, weights in models.items()}

    def _post(self, requests: list[Request]) -> list[Request]:
        for request in requests:
            self.router.post(request)
        return requests

    def _await(
        self, requests: list[Request], wait: Callable[[Callable[[], bool], float], None]
    ) -> None:
        try:
            wait(lambda: all(r.ended_at is not None for r in requests), self._longest_s)
        finally:
            for request in requests:
                self.router.withdraw(request)
        if late := [request.client for request in requests if request.ended_at is None]:
            self.router.monitor.note(
                f"No answer in {self._longest_s:g} s from {self.router.presence.label(late)}."
            )

    def _receipt(
        self, client: int, asked: protocol.ModelOffer, packet: Packet
    ) -> protocol.Receipt | None:
        if isinstance(asked, protocol.Shutdown):
            self.router.presence.released.add(client)
        return packet.header if isinstance(packet.header, protocol.Receipt) else None


def _usage(packet: Packet) -> ResourceUsage | None:
    if isinstance(packet.header, protocol.Receipt):  # A plain Flower client measures nothing.
        return None
    return packet.expect(protocol.MeasureReply).usage
