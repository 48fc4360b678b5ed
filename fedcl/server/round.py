"""One round, under any schedule: send work, take in what comes back, merge."""

from collections.abc import Callable

from fedcl.core.errors import RunError
from fedcl.flower.strategy import merged, prepared
from fedcl.methods.server import Server, Update
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.dispatcher import Dispatcher
from fedcl.server.jobs import JobOutcome, PendingJob
from fedcl.server.ledger import Ledger
from fedcl.server.runtime import Runtime
from fedcl.server.state import CoordinatorState
from fedcl.server.validation import validate_uploads

MOST_REJECTED_CLIENTS = 10
"""A run has diverged when this many clients, or all, are rejected with no update between them."""
MOST_WASTED_JOBS = 1000
"""The most jobs per slot that one round may waste."""


class Round:
    def __init__(
        self,
        resolved: ResolvedScenario,
        state: CoordinatorState,
        runtime: Runtime,
        note: Callable[[str], None],
    ) -> None:
        self.resolved, self.state, self.runtime, self.note = resolved, state, runtime, note
        self.rules, self.queue, self.number = resolved.rules, runtime.queue, state.round + 1
        concurrency = self.rules.slots if self.rules.rolling else None
        positions = resolved.timeline.finished(state.client_table.clock)
        furthest = int(positions[positions < resolved.timeline.tasks].max(initial=0))
        server = Server(
            state.weights, resolved.clients, state.strategy_state, self.number, resolved.seed, concurrency,
            resolved.layout, tuple(state.met), furthest, resolved.server_streams,
        )  # fmt: skip
        self.server = prepared(resolved.strategy, server)
        state.strategy_state = self.server.state  # also if nothing is merged in this round
        self.dispatcher = Dispatcher(resolved, state, self.server, self.queue)
        self.ledger = Ledger(resolved, self.number)
        self.merged: list[Update] = []
        self._buffer: list[tuple[PendingJob, Update]] = []
        self._screened: dict[int, Update | str] = {}
        self._rejection: tuple[int, str] | None = None

    def play(self) -> None:
        self._collect()
        if not self.rules.rolling:
            self.queue.recall(self.state.in_flight)
            for pending in self.state.arrived + self.state.in_flight:
                self._settle(pending, "dropped" if pending.lost else "late")
            self.state.in_flight, self.state.arrived = [], []
            for pending, _ in sorted(self._buffer, key=lambda taken: taken[0].client):
                self._settle(
                    pending, "merged" if len(self._buffer) >= self.rules.quorum else "abandoned"
                )
        if len(self._buffer) >= self.rules.quorum:
            self._merge()
        else:
            self.dispatcher.check_attendance()
        self.state.round, self.state.now = self.number, self.queue.now
        if not self.resolved.timeline.own_clock:
            self.state.client_table.clock += 1

    def end_run(self) -> None:
        """What is still under way when the run ends was sent for nothing."""
        for pending in self.state.in_flight:
            if pending.left_s is None or pending.left_s > self.queue.now:
                pending.reply = None
        for pending in self.state.arrived + self.state.in_flight:
            self._settle(pending, "unfinished")
        self.state.in_flight, self.state.arrived = [], []

    def _collect(self) -> None:
        """Until the buffer is full, the deadline has passed, or no one is left to wait for."""
        state, rules = self.state, self.rules
        deadline = None
        while len(self._buffer) < rules.goal:
            if not state.arrived:
                if rules.rolling or deadline is None:
                    self.dispatcher.fill()
                    deadline = self.queue.now + rules.deadline_s
                state.arrived = self.queue.wait(deadline) if state.in_flight else []
                if not state.arrived:
                    return
                ended = set(state.arrived)
                state.in_flight = [pending for pending in state.in_flight if pending not in ended]
            self._take(state.arrived[0])
            del state.arrived[0]
            if self.ledger.outcomes.total() > MOST_WASTED_JOBS * rules.slots + rules.goal:
                raise RunError(f"round {self.number} cannot fill its buffer: {self.waste()}.")

    def _take(self, pending: PendingJob) -> None:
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
        if pending.job.serial not in self._screened:
            wanted = self.rules.goal - len(self._buffer)
            next_up = state.arrived[:wanted]
            self._screened = validate_uploads(self.resolved, self.server, state.version, next_up)
        update = self._screened.pop(pending.job.serial)
        if isinstance(update, str):
            return self._reject(pending, update)
        state.failing = []
        self._buffer.append((pending, update))
        # It will be merged, and the client may be sent more work before then.
        if self.rules.rolling:
            self._settle(pending, "merged")
        return None

    def _reject(self, pending: PendingJob, fault: str) -> None:
        state, roster = self.state, self.resolved.roster
        self.note(f"Client {roster.names[pending.client]}'s update was rejected: {fault}.")
        self.dispatcher.benched.add(pending.client)
        self._settle(pending, "rejected")
        state.failing = sorted({*state.failing, pending.client})
        self._rejection = pending.job.position, fault

    def check_divergence(self) -> None:
        """Only once the round is over, because the next update to arrive may be sound."""
        if self._buffer or self._rejection is None:
            return
        resolved, (position, fault) = self.resolved, self._rejection
        holders = (resolved.roster.sizes[:, position] > 0) & (self.number <= resolved.last_round)
        if len(self.state.failing) >= min(int(holders.sum()), MOST_REJECTED_CLIENTS):
            raise RunError(
                f"training has diverged: in round {self.number} every update is rejected, the last "
                f"because {fault}. Lower training.lr or the method's strength, or "
                "standardise the data."
            )

    def _settle(self, pending: PendingJob, outcome: JobOutcome) -> None:
        state, job, table = self.state, pending.job, self.state.client_table
        self.ledger.enter(pending, outcome, state.version - pending.version)
        self.runtime.settle(job, outcome == "merged")
        if self.resolved.timeline.own_clock and outcome not in ("dropped", "unfinished"):
            table.clock[job.client] += 1
        if outcome == "merged":
            table.position[job.client], table.seen[job.client] = job.position, job.round
            if self.dispatcher.down.sparsifies:
                state.held[job.client] = pending.download

    def _merge(self) -> None:
        state, orders = self.state, self.resolved.roster.orders
        self.merged = sorted((update for _, update in self._buffer), key=lambda u: u.client)
        server = merged(self.resolved.strategy, self.server, self.merged)
        # Clients no longer download a settled tensor, so no server optimiser may move it.
        settled = self.resolved.layout.settled(int(state.client_table.position.max()))
        final = {name: value for name, value in state.weights.items() if name in settled}
        state.weights, state.strategy_state = server.weights | final, server.state
        state.version += 1
        tasks = {t for f, _ in self._buffer for t in orders[f.client][: f.job.position + 1]}
        state.met = sorted(tasks.union(state.met))
        for update in self.merged:
            state.client_table.last_loss[update.client] = update.loss

    def waste(self) -> str:
        """What became of the jobs that were not merged."""
        outcomes = self.ledger.outcomes
        wasted = [
            f"{count} {outcome}" for outcome, count in outcomes.items() if outcome != "merged"
        ]
        return f"its jobs ended {', '.join(wasted)}" if wasted else "no client was there"
