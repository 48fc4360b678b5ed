"""The server half: fedcl's own `Round`, played between `configure_train` and `aggregate_train`."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid

from fedcl.client.messages import Job
from fedcl.core.errors import InputError, RunError
from fedcl.core.tensors import Tensors
from fedcl.data import Catalog
from fedcl.flower import plain
from fedcl.flower.described import DescribedScenario
from fedcl.flower.members import Members, by_node, read_packet
from fedcl.flower.options import ServerOptions
from fedcl.flower.progress import POSITION, TaskProgress
from fedcl.flower.rows import AppData, AppRows
from fedcl.flower.scoring import Scorer
from fedcl.methods import BaseStrategy
from fedcl.methods.growth import overlay
from fedcl.network import WEIGHTS
from fedcl.runtimes.remote.protocol import is_packet
from fedcl.runtimes.remote.queue import StateVersions, train_requests
from fedcl.runtimes.remote.records import TTL_S, ensure_identity, to_record, to_tensors
from fedcl.runtimes.remote.validation import read_reply
from fedcl.scenario import load_scenario
from fedcl.server.jobs import PendingJob
from fedcl.server.round import Round
from fedcl.server.runtime import JobQueue
from fedcl.server.state import ClientTable, CoordinatorState

TICKS = 2
"""A task's length on the timeline, on which the clock is set anew for each round: to the task's
last tick if the round is its last, and else to its first."""
_log = logging.getLogger("flwr")


class _Outbox(JobQueue):
    """Holds a round's jobs while Flower's loop delivers them. They all end at once."""

    def __init__(self) -> None:
        self.now, self.absent = 0.0, set()
        self.jobs: list[PendingJob] = []

    def send(self, in_flight: Sequence[PendingJob]) -> None:
        self.jobs += in_flight

    def wait(self, until: float) -> list[PendingJob]:
        ended, self.jobs = self.jobs, []
        return ended

    def recall(self, in_flight: Sequence[PendingJob]) -> None:
        self.jobs = []

    def hurry(self) -> None:
        return


class FlowerServer:
    """All that a strategy remembers in a Flower app, from round to round and from call to call."""

    resolved: DescribedScenario
    state: CoordinatorState

    def __init__(self, strategy: BaseStrategy, initial: ArrayRecord) -> None:
        self.strategy, self._notes = strategy, set[str]()
        self.members = Members(strategy, to_tensors(initial), self.note)
        self.versions, self.progress = StateVersions(), TaskProgress()
        self.scorer = Scorer(self.members, self.versions, self.note)
        self.queue: JobQueue = _Outbox()
        self._round: Round | None = None
        self._planned, self._failed = self.progress, False
        self._sent: list[Message] = []
        self._causes: list[str] = []
        self._server_rows: AppRows | None = None

    def note(self, text: str) -> None:
        """Write a warning to Flower's log, once."""
        self._causes.append(text)
        if text not in self._notes:
            self._notes.add(text)
            _log.warning("%s", text)

    def settle(self, job: Job, accepted: bool) -> None:
        """Have the client's next job start from this one's state, if it was accepted."""
        if accepted:
            self.versions.accepted[job.client] = job.serial

    def configure_train(
        self, arrays: ArrayRecord, config: Mapping[str, Any], grid: Grid, options: ServerOptions,
        opens_call: bool, left: int | None, timeout_s: float,
    ) -> list[Message]:  # fmt: skip
        """Greet new nodes, open a round, and return the messages of its jobs."""
        ensure_identity()
        if self._round is not None:  # A wrapper has withheld the last round's replies.
            self._round.play()
            self.progress, self._round = self._planned, None
        members = self.members
        greeted = members.refresh(grid, config, options, timeout_s)
        tasks = max((len(m.summary.tasks) for m in members.clients if m.summary), default=None)
        planned = self.progress.next(config, opens_call and not self._failed, left, tasks)
        if tasks and planned.position and not self.progress.rounds:
            raise InputError("start at task 0, and use one strategy object for all", POSITION)
        self._planned = planned
        self._resolve(options, tasks or planned.position + 1, greeted)
        self.adopt(arrays)
        self.state.client_table.clock[:] = TICKS * planned.position + planned.closes
        self.queue.absent = set(range(len(members.clients))) - set(members.online)
        self._round = Round(self.resolved, self.state, self, self.note)
        self._round.dispatcher.fill()
        for pending in self.state.in_flight:  # The timeline knows only ticks.
            of_task, of_run = planned.rounds_over(int(self.resolved.timeline.tasks[pending.client]))
            pending.job = replace(pending.job, of_task=of_task, of_run=of_run)
        self._sent = self._messages({**config, POSITION: planned.position})
        return self._sent

    def aggregate_train(self, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Merge the round's usable updates. Raises RunError, with the causes, if there is none."""
        if (round := self._round) is None:
            raise RunError("`aggregate_train` was called without a `configure_train` before it")
        answers, self._round, self._causes = by_node(self._sent, replies), None, []
        nodes = {job.client: self.members.clients[job.client].node for job in self.state.in_flight}
        jobs = {pending.client: pending.job.serial for pending in self.state.in_flight}
        for pending in self.state.in_flight:
            self._receive(pending, answers.get(nodes[pending.client] or 0))
        round.play()
        self._failed = not round.merged and bool(round.ledger.outcomes.keys() - {"empty"})
        if self._failed:
            causes = " ".join(self._causes[:5])
            raise RunError(f"no update of round {round.number} can be used. {causes}")
        self.progress = self._planned
        merged = [c for c, serial in jobs.items() if self.versions.accepted.get(c) == serial]
        metrics = plain.mean_metrics([answers[nodes[client] or 0].content for client in merged])
        sizes = round.ledger.bytes
        metrics.update({"up_bytes": sizes["up"] + sizes["peer"], "down_bytes": sizes["down"]})
        return self.arrays(self.state.weights), metrics

    def arrays(self, weights: Tensors) -> ArrayRecord:
        """The shared `weights`, completed to a `state_dict` that the user's model can load."""
        return to_record(self._state_dict(weights))

    def adopt(self, arrays: ArrayRecord) -> None:
        """Take over what the caller has changed in the global model, as by adding noise."""
        state, given, own = self.state, to_tensors(arrays), self._state_dict(self.state.weights)
        if {n: t.shape for n, t in given.items()} != {n: t.shape for n, t in own.items()}:
            raise InputError("these arrays are of another model. Make a new strategy for it.")
        changed = {
            name: overlay(weight, given[name].to(weight))
            for name, weight in state.weights.items()
            if name in own and not torch.equal(given[name].to(weight), own[name])
        }
        if changed:
            state.weights = state.weights | changed
            state.client_table.seen[:] = 0  # No client holds any of these values yet.

    def _state_dict(self, weights: Tensors) -> Tensors:
        layout = self.resolved.layout
        whole, first = layout.state_dict(weights), layout.state_dict({})
        return {name: overlay(first[name], whole[name]) for name in self.members.initial}

    def _resolve(self, options: ServerOptions, tasks: int, greeted: list[int]) -> None:
        """Write down this round's scenario, in which there may be new clients."""
        members = self.members
        assert members.model is not None
        (summary, layout), settings, online = members.model, members.settings, len(members.online)
        sampled = max(int(options.fraction_train * online), options.min_train_nodes)
        scenario = load_scenario(
            {
                "data": AppData(),
                "strategy": self.strategy,
                "seed": layout.seed,
                "clients": {"sampling": {"kind": "uniform", "per_round": sampled}},
                "schedule": {"kind": "sync", "rounds_per_task": TICKS},
                "compression": (options.compression or settings.compression) if settings else {},
            }
        )
        if options.compression and not settings:
            raise InputError("plain Flower clients have no codecs. Use client_app.", "compression")
        first = not hasattr(self, "state")
        if first:
            self._server_rows = _read_server_rows(self.strategy, options, layout.catalog)
            weights = {name: layout.initial()[name] for name in summary.shared}
            self.state = CoordinatorState(weights, ClientTable.blank(0))
        roster = members.roster(tasks)
        self.resolved = DescribedScenario(scenario, roster, layout, summary, self._server_rows)
        table, blank = self.state.client_table, ClientTable.blank(len(roster.names))
        for name, column in vars(blank).items():
            setattr(table, name, np.r_[getattr(table, name), column[len(getattr(table, name)) :]])
        for client in greeted:
            member, start = members.clients[client], self.versions.accepted.get(client)
            if start is not None and member.summary and start not in member.summary.states:
                self.note(f"Client {member.name} has lost its state, and starts afresh.")
                del self.versions.accepted[client]
                self.state.start_afresh(client)

    def _messages(self, config: Mapping[str, Any]) -> list[Message]:
        jobs, whole, messages = self.state.in_flight, dict[int, ArrayRecord](), []
        for pending, packet in zip(
            jobs, train_requests(self.resolved, jobs, self.versions), strict=True
        ):
            member = self.members.clients[pending.client]
            content = packet.records(config)
            if member.summary is None:
                if pending.job.payload.keys() != {WEIGHTS}:
                    raise RunError("the strategy sends more than weights. Use client_app.")
                if id(pending.download) not in whole:
                    whole[id(pending.download)] = self.arrays(pending.download)
                content = plain.request(whole[id(pending.download)], config)
            messages.append(Message(content, member.node or 0, MessageType.TRAIN, ttl=TTL_S))
        return messages

    def _receive(self, pending: PendingJob, answer: Message | None) -> None:
        member = self.members.clients[pending.client]
        try:
            if answer is None:
                raise ValueError("it did not answer in time")
            if member.summary or answer.has_error() or is_packet(answer):
                pending.reply = read_reply(self.resolved, pending.client, read_packet(answer))
            else:
                pending.reply = plain.read_reply(self.resolved, answer.content)
        except ValueError as error:
            self.note(f"Client {member.name} sent no update: {str(error).rstrip('.')}.")
            pending.lost, member.node = True, None


def _read_server_rows(
    strategy: BaseStrategy, options: ServerOptions, catalog: Catalog
) -> AppRows | None:
    if not strategy.needs_server_rows:
        return None
    if len(options.server_data or ()) != len(catalog.tasks) or not options.server_data:
        cause = "this strategy trains on the server's rows. Pass `start` a data set for each task."
        raise InputError(cause, "server_data")
    rows = AppRows.read(options.server_data, "server_data")
    if rows.labels is not None:
        rows.check_labels(catalog.outputs, "server_data")
    return rows
