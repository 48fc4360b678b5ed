"""One round, under any schedule: send jobs, take in what comes back, and merge."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from fedcl.client.messages import Reply
from fedcl.core.errors import RunError
from fedcl.methods import Server, Update
from fedcl.methods.aggregation import prepared
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.coverage import Coverage
from fedcl.server.dispatcher import Dispatcher
from fedcl.server.gate import Gate
from fedcl.server.jobs import JobOutcome, PendingJob
from fedcl.server.ledger import Ledger, Transfer
from fedcl.server.runtime import Trainers
from fedcl.server.state import CoordinatorState
from fedcl.server.validation import validate_uploads
from fedcl.training.single import functional_model

MOST_REJECTED_CLIENTS = 10
"""A run has diverged when this many clients, or all, are rejected with no update between them."""
MOST_WASTED_JOBS = 1000
"""The most jobs for each slot that one round may waste."""


class Accepted(NamedTuple):
    """A job whose update the aggregator has taken. Its reply no longer holds the upload."""

    pending: PendingJob
    reply: Reply
    transfers: list[Transfer]


class Round:
    """Plays the next round of a run, and updates the coordinator's `state` as it goes."""

    def __init__(
        self, resolved: ResolvedScenario, state: CoordinatorState, runtime: Trainers,
        note: Callable[[str], None], gate: Gate | None = None,
    ) -> None:  # fmt: skip
        self.resolved, self.state, self.runtime, self.note = resolved, state, runtime, note
        self.gate = gate or Gate(resolved, state.round + 1, state.client_table)
        self.coverage = Coverage(resolved, state, runtime.queue.absent)
        self.gate.plan(self.coverage)
        self.rules, self.queue, self.number = self.gate.rules, runtime.queue, state.round + 1
        positions = resolved.timeline.finished(state.client_table.clock)
        furthest = int(positions[positions < resolved.timeline.tasks].max(initial=0))
        model = functional_model(resolved.layout) if resolved.layout.runnable else None
        server = Server(
            state.weights, resolved.clients, state.strategy_state, self.number, resolved.seed,
            self.rules.slots if self.rules.rolling else None, resolved.layout, tuple(state.met),
            furthest, resolved.server_streams, model,
        )  # fmt: skip
        self._switches = partial(resolved.scenario.training.switches, resolved.layout.device)
        with self._switches():
            self.server = prepared(resolved.strategy, server)
        state.strategy_state = self.server.state  # It is kept also if this round merges nothing.
        self.dispatcher = Dispatcher(self.gate, state, self.server, self.queue)
        self.ledger = Ledger(resolved, self.number)
        self.merged: list[Reply] = []
        """The replies whose updates were merged, in client order."""
        self._aggregator = self.gate.aggregator(self.server)
        self._accepted: list[Accepted] = []
        self._validated: dict[int, Update | str] = {}
        self._rejection: tuple[int, str] | None = None

    @property
    def loss(self) -> float | None:
        """The mean training loss over the rows of the updates that were merged."""
        losses, rows = [own.loss for own in self.merged], [own.examples for own in self.merged]
        return float(np.average(losses, weights=rows)) if self.merged else None

    def play(self) -> None:
        """Collect updates, and merge them if they make a quorum."""
        state = self.state
        self._collect()
        self._accepted.sort(key=lambda accepted: accepted.pending.client)
        if not self.rules.rolling:
            self.queue.recall(state.in_flight)
            for pending in state.arrived + state.in_flight:
                self._settle(pending, "dropped" if pending.lost else "late")
            state.in_flight, state.arrived = [], []
            self._complete_uploads()
        has_quorum = len(self._accepted) >= self.rules.quorum or self.gate.must_merge
        if not self.rules.rolling:
            for pending, _, transfers in self._accepted:
                self._settle(pending, "merged" if has_quorum else "abandoned", transfers)
        if has_quorum:
            self._merge()
        else:
            self.dispatcher.check_attendance()
        state.round, state.now = self.number, self.queue.now

    def end_run(self) -> None:
        """Enter the jobs that are still under way when the run ends. They were sent for nothing."""
        for pending in self.state.in_flight:
            if pending.left_s is None or pending.left_s > self.queue.now:
                pending.reply = None
        for pending in self.state.arrived + self.state.in_flight:
            self._settle(pending, "unfinished")
        self.state.in_flight, self.state.arrived = [], []

    def check_divergence(self) -> None:
        """Raise RunError if updates are only ever rejected. Call it once the round is over."""
        if self._accepted or self._rejection is None:
            return
        resolved, (position, fault) = self.resolved, self._rejection
        holders = (resolved.roster.sizes[:, position] > 0) & (self.number <= resolved.last_round)
        if len(self.state.failing) >= min(int(holders.sum()), MOST_REJECTED_CLIENTS):
            raise RunError(
                f"training has diverged: in round {self.number} every update is rejected, the last "
                f"because {fault}. Lower training.lr or the method's strength, or "
                "standardise the data."
            )

    def waste(self) -> str:
        """What became of the jobs that were not merged, as a clause for a message."""
        wasted = [f"{n} {how}" for how, n in self.ledger.outcomes.items() if how != "merged"]
        return f"its jobs ended {', '.join(wasted)}" if wasted else "no client was there"

    def _collect(self) -> None:
        """Take replies until enough are accepted, the deadline has passed, or none can come."""
        state, rules = self.state, self.rules
        deadline, awaited = None, math.inf
        while len(self._accepted) < rules.goal:
            if not state.arrived:
                if rules.rolling or deadline is None:
                    self.dispatcher.fill()
                    deadline = self.queue.now + rules.deadline_s
                state.arrived = self.queue.wait(deadline) if state.in_flight else []
                if not state.arrived:
                    return
                ended = set(state.arrived)
                state.in_flight = [pending for pending in state.in_flight if pending not in ended]
                # A rolling schedule's result depends on the order of arrival anyway.
                if not rules.rolling:
                    awaited = min((p.client for p in state.in_flight), default=math.inf)
            self._take(state.arrived[0], awaited)
            del state.arrived[0]
            if self.ledger.outcomes.total() > MOST_WASTED_JOBS * rules.slots + rules.goal:
                raise RunError(f"round {self.number} cannot fill its buffer: {self.waste()}.")

    def _take(self, pending: PendingJob, lowest_awaited: float) -> None:
        """Take in the job's upload, or else settle the job as wasted."""
        state, reply = self.state, pending.reply
        if reply is None:
            return self._settle(pending, "dropped")
        if reply.skipped:
            self.note(
                "Rows that would have been alone in a batch are skipped: BatchNorm needs two."
            )
        if not reply.examples:
            self.dispatcher.benched.add(pending.client)
            return self._settle(pending, "empty")
        if state.version - pending.version > self.rules.max_staleness:
            return self._settle(pending, "stale")
        return self._take_upload(pending, lowest_awaited)

    def _take_upload(self, pending: PendingJob, lowest_awaited: float) -> None:
        """Give the job's update to the aggregator, or reject it."""
        state = self.state
        if pending.job.serial not in self._validated:
            next_up = state.arrived[: self.rules.goal - len(self._accepted)]
            self._validated = validate_uploads(self.resolved, self.server, state.version, next_up)
        update = self._validated.pop(pending.job.serial)
        if isinstance(update, str):
            return self._reject(pending, update)
        self._accept(pending)
        return self._aggregator.add(update, min(lowest_awaited, update.client + 1))

    def _complete_uploads(self) -> None:
        """Fetch what the accepted clients have yet to send. Here their replies held it all."""

    def _accept(self, pending: PendingJob) -> None:
        assert pending.reply is not None
        self.state.failing, transfers = [], self.ledger.transfers(pending)
        pending.reply = replace(pending.reply, payload={})
        self._accepted.append(Accepted(pending, pending.reply, transfers))
        if self.rules.rolling:  # It will be merged, and the client may get a new job before then.
            self._settle(pending, "merged", transfers)

    def _reject(self, pending: PendingJob, fault: str) -> None:
        name = self.resolved.roster.names[pending.client]
        self.note(f"Client {name}'s update was rejected: {fault}.")
        self.dispatcher.benched.add(pending.client)
        self._settle(pending, "rejected")
        self.state.failing = sorted({*self.state.failing, pending.client})
        self._rejection = pending.job.position, fault

    def _settle(
        self, pending: PendingJob, outcome: JobOutcome, transfers: list[Transfer] | None = None
    ) -> None:
        """Enter a job's outcome in the ledger, and have the client keep or drop its new state."""
        state, job, table = self.state, pending.job, self.state.client_table
        transfers = self.ledger.transfers(pending) if transfers is None else transfers
        self.ledger.enter(job.client, transfers, outcome, state.version - pending.version)
        self.runtime.settle(job, outcome == "merged")
        if self.resolved.timeline.own_clock and self._counts(pending, outcome):
            table.clock[job.client] += 1
        if outcome == "merged":
            table.position[job.client], table.seen[job.client] = job.position, job.round
            if self.dispatcher.down.sparsifies:
                state.held[job.client] = pending.download

    def _counts(self, pending: PendingJob, outcome: JobOutcome) -> bool:
        """Whether a job counts towards the task of a client that keeps its own clock."""
        if outcome in ("dropped", "unfinished"):
            return False
        if outcome in ("merged", "empty") or not pending.job.closes:
            return True
        return not self.coverage.holds_back(pending.client)

    def _merge(self) -> None:
        state, orders = self.state, self.resolved.roster.orders
        with self._switches():
            server, met = self._aggregator.merged(), set(state.met)
        # Clients no longer download a settled tensor, so no server optimiser may move it.
        settled = self.resolved.layout.settled(int(state.client_table.position.max()))
        final = {name: value for name, value in state.weights.items() if name in settled}
        state.weights, state.strategy_state = server.weights | final, server.state
        for pending, reply, _ in self._accepted:
            met.update(orders[pending.client][: pending.job.position + 1])
            state.client_table.last_loss[pending.client] = reply.loss
            self.merged.append(reply)
        # A merge of noise alone counts, since playing it again would tell that no one was drawn.
        positions = {accepted.pending.job.position for accepted in self._accepted}
        state.trained = sorted({*state.trained, *(positions or [self.server.position])})
        state.version, state.met = state.version + 1, sorted(met)
