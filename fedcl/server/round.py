"""One round, under any schedule: send work, take in what comes back, merge."""

from collections.abc import Callable

from fedcl.core.errors import RunError
from fedcl.server.dispatcher import Dispatcher
from fedcl.server.flight import Flight, Outcome
from fedcl.server.ledger import Ledger
from fedcl.server.plan import Plan
from fedcl.server.runtime import Runtime
from fedcl.server.screening import screen
from fedcl.server.standing import Standing
from fedcl.strategies.server import Server, Update
from fedcl.strategies.strategy import merged, prepared

DIVERGED = 10
"""A run has diverged when this many clients, or all, are rejected with no update between them."""
FRUITLESS = 1000
"""The most jobs per slot that one round may waste."""


class Round:
    def __init__(
        self, plan: Plan, standing: Standing, runtime: Runtime, note: Callable[[str], None]
    ) -> None:
        self.plan, self.standing, self.runtime, self.note = plan, standing, runtime, note
        self.rules, self.courier, self.number = plan.rules, runtime.courier, standing.round + 1
        concurrency = self.rules.slots if self.rules.rolling else None
        positions = plan.timeline.finished(standing.register.clock)
        furthest = int(positions[positions < plan.timeline.tasks].max(initial=0))
        server = Server(
            standing.weights, plan.clients, standing.state, self.number, plan.seed, concurrency,
            plan.layout, tuple(standing.met), furthest, plan.server_streams,
        )  # fmt: skip
        self.server = prepared(plan.strategy, server)
        standing.state = self.server.state  # also if nothing is merged in this round
        self.dispatcher = Dispatcher(plan, standing, self.server, self.courier)
        self.ledger = Ledger(plan, self.number)
        self.merged: list[Update] = []
        self._buffer: list[tuple[Flight, Update]] = []
        self._screened: dict[int, Update | str] = {}
        self._rejection: tuple[int, str] | None = None

    def play(self) -> None:
        self._collect()
        if not self.rules.rolling:
            self.courier.recall(self.standing.flights)
            for flight in self.standing.arrived + self.standing.flights:
                self._settle(flight, "dropped" if flight.lost else "late")
            self.standing.flights, self.standing.arrived = [], []
            for flight, _ in sorted(self._buffer, key=lambda taken: taken[0].client):
                self._settle(
                    flight, "merged" if len(self._buffer) >= self.rules.quorum else "abandoned"
                )
        if len(self._buffer) >= self.rules.quorum:
            self._merge()
        else:
            self.dispatcher.check_attendance()
        self.standing.round, self.standing.now = self.number, self.courier.now
        if not self.plan.timeline.own_clock:
            self.standing.register.clock += 1

    def end_run(self) -> None:
        """What is still under way when the run ends was sent for nothing."""
        for flight in self.standing.flights:
            if flight.left_s is None or flight.left_s > self.courier.now:
                flight.reply = None
        for flight in self.standing.arrived + self.standing.flights:
            self._settle(flight, "unfinished")
        self.standing.flights, self.standing.arrived = [], []

    def _collect(self) -> None:
        """Until the buffer is full, the deadline has passed, or no one is left to wait for."""
        standing, rules = self.standing, self.rules
        deadline = None
        while len(self._buffer) < rules.goal:
            if not standing.arrived:
                if rules.rolling or deadline is None:
                    self.dispatcher.fill()
                    deadline = self.courier.now + rules.deadline_s
                standing.arrived = self.courier.wait(deadline) if standing.flights else []
                if not standing.arrived:
                    return
                ended = set(standing.arrived)
                standing.flights = [flight for flight in standing.flights if flight not in ended]
            self._take(standing.arrived[0])
            del standing.arrived[0]
            if self.ledger.outcomes.total() > FRUITLESS * rules.slots + rules.goal:
                raise RunError(f"round {self.number} cannot fill its buffer: {self.waste()}.")

    def _take(self, flight: Flight) -> None:
        standing, reply = self.standing, flight.reply
        if reply is None:
            return self._settle(flight, "dropped")
        if reply.skipped:
            self.note(
                "Rows that would have been alone in a batch are skipped: BatchNorm needs two."
            )
        if not reply.examples:
            self.dispatcher.benched.add(flight.client)
            return self._settle(flight, "empty")
        if standing.version - flight.version > self.rules.max_staleness:
            return self._settle(flight, "stale")
        if flight.job.serial not in self._screened:
            wanted = self.rules.goal - len(self._buffer)
            next_up = standing.arrived[:wanted]
            self._screened = screen(self.plan, self.server, standing.version, next_up)
        update = self._screened.pop(flight.job.serial)
        if isinstance(update, str):
            return self._reject(flight, update)
        standing.failing = []
        self._buffer.append((flight, update))
        # It will be merged, and the client may be sent more work before then.
        if self.rules.rolling:
            self._settle(flight, "merged")
        return None

    def _reject(self, flight: Flight, fault: str) -> None:
        standing, roster = self.standing, self.plan.roster
        self.note(f"Client {roster.names[flight.client]}'s update was rejected: {fault}.")
        self.dispatcher.benched.add(flight.client)
        self._settle(flight, "rejected")
        standing.failing = sorted({*standing.failing, flight.client})
        self._rejection = flight.job.position, fault

    def check_divergence(self) -> None:
        """Only once the round is over, because the next update to arrive may be sound."""
        if self._buffer or self._rejection is None:
            return
        plan, (position, fault) = self.plan, self._rejection
        holders = (plan.roster.sizes[:, position] > 0) & (self.number <= plan.last_round)
        if len(self.standing.failing) >= min(int(holders.sum()), DIVERGED):
            raise RunError(
                f"training has diverged: in round {self.number} every update is rejected, the last "
                f"because {fault}. Lower training.lr or the method's strength, or "
                "standardise the data."
            )

    def _settle(self, flight: Flight, outcome: Outcome) -> None:
        standing, job, register = self.standing, flight.job, self.standing.register
        self.ledger.enter(flight, outcome, standing.version - flight.version)
        self.runtime.settle(job, outcome == "merged")
        if self.plan.timeline.own_clock and outcome not in ("dropped", "unfinished"):
            register.clock[job.client] += 1
        if outcome == "merged":
            register.position[job.client], register.seen[job.client] = job.position, job.round
            if self.dispatcher.down.sparsifies:
                standing.held[job.client] = flight.download

    def _merge(self) -> None:
        standing, orders = self.standing, self.plan.roster.orders
        self.merged = sorted((update for _, update in self._buffer), key=lambda u: u.client)
        server = merged(self.plan.strategy, self.server, self.merged)
        # Clients no longer download a settled tensor, so no server optimiser may move it.
        settled = self.plan.layout.settled(int(standing.register.position.max()))
        final = {name: value for name, value in standing.weights.items() if name in settled}
        standing.weights, standing.state = server.weights | final, server.state
        standing.version += 1
        tasks = {t for f, _ in self._buffer for t in orders[f.client][: f.job.position + 1]}
        standing.met = sorted(tasks.union(standing.met))
        for update in self.merged:
            standing.register.last_loss[update.client] = update.loss

    def waste(self) -> str:
        """What became of the jobs that were not merged."""
        outcomes = self.ledger.outcomes
        wasted = [
            f"{count} {outcome}" for outcome, count in outcomes.items() if outcome != "merged"
        ]
        return f"its jobs ended {', '.join(wasted)}" if wasted else "no client was there"
