"""Plays a run's rounds, and writes its tables as it goes."""

import time
from collections.abc import Iterator

from fedcl.core.errors import RunError
from fedcl.evaluation.evaluator import FinalModels
from fedcl.results import RunFolder, Watcher
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.budget import RunBudget
from fedcl.server.coverage import Coverage
from fedcl.server.evaluation import evaluate, measure
from fedcl.server.private import gate_for
from fedcl.server.round import Round
from fedcl.server.runtime import Runtime
from fedcl.server.secure import SecureRound
from fedcl.server.state import ClientTable, CoordinatorState

MOST_WASTED_ROUNDS = 50
"""A run is stopped after this many rounds in a row whose work all went to waste."""


class Coordinator:
    """Plays one round at a time, then has the clients scored and appends to the run's tables.

    It starts from `state`, or else from the untrained model. A private run's rounds are paid from
    `budget`.
    """

    def __init__(
        self,
        resolved: ResolvedScenario,
        runtime: Runtime,
        folder: RunFolder,
        watch: Watcher,
        state: CoordinatorState | None = None,
        budget: RunBudget | None = None,
    ) -> None:
        self.budget = budget
        self.resolved, self.runtime, self.folder, self.watch = resolved, runtime, folder, watch
        self.notes: dict[str, None] = {}
        initial = resolved.layout.initial()
        self.state = state or CoordinatorState(
            {name: initial[name] for name in resolved.shared}, ClientTable.blank(resolved.clients)
        )
        Coverage(resolved, self.state, runtime.queue.absent).check_plan()
        runtime.queue.now = self.state.now
        runtime.queue.send(self.state.in_flight)

    @property
    def finished(self) -> bool:
        """Whether every client has finished its tasks or left for good."""
        resolved, state = self.resolved, self.state
        done = resolved.timeline.finished(state.client_table.clock) == resolved.timeline.tasks
        return bool((done | (resolved.last_round <= state.round)).all())

    def final_models(self) -> Iterator[tuple[int, FinalModels]]:
        """The clients' own models, as the last evaluation scored them."""
        begun = self.resolved.timeline.begun(self.state.client_table.clock)
        return self.runtime.final_models(begun.tolist())

    def note(self, text: str) -> None:
        """Tell the user something, once in a run."""
        if text not in self.notes:
            self.notes[text] = None
            self.watch.note(text)

    def step(self) -> None:
        """Play one round."""
        resolved, state = self.resolved, self.state
        if state.round == 0:
            self.folder.append("evaluations", evaluate(resolved, state, self.runtime, False).rows)
            self._record_stages()
        started = time.perf_counter()
        kind = SecureRound if resolved.scenario.secure else Round
        gate = gate_for(resolved, state.round + 1, state.client_table, self.budget, self.note)
        round, version = kind(resolved, state, self.runtime, self.note, gate), state.version
        round.play()
        awaited = round.coverage.advance_clocks(state.version > version, self.note)
        last = self.finished
        if last:
            round.end_run()
        if used := measure(resolved, state, self.runtime):
            self.folder.append("resources", used)
        rows, score, classified = evaluate(resolved, state, self.runtime, last)
        self._record_stages()
        self.folder.append("messages", round.ledger.rows)
        self.folder.append("evaluations", rows)
        state.classified = classified
        merged, sizes = round.merged, round.ledger.bytes
        loss = round.loss if resolved.strategy.trains and resolved.tells_figures else None
        row = (
            state.round, len(merged), sizes["up"], sizes["down"], time.perf_counter() - started,
            state.now, loss, score, sizes["peer"], sizes["wasted"],
            "merged" if state.version > version else "skipped",
        )  # fmt: skip
        self.folder.append("rounds", [row])
        self.watch.round(state.round, loss, score)
        self._check_progress(round, last)
        round.coverage.check_attempts(awaited, round.waste(), real=self.runtime.sites is not None)

    def _record_stages(self) -> None:
        """Note the tasks that have ended, so that each end is scored and measured only once."""
        table = self.state.client_table
        table.stage = self.resolved.timeline.finished(table.clock)

    def _check_progress(self, round: Round, last: bool) -> None:
        state = self.state
        round.check_divergence()
        if round.merged:
            state.wasted_rounds = 0
        elif round.ledger.outcomes.keys() - {"empty"}:
            state.wasted_rounds += 1
        if state.wasted_rounds >= MOST_WASTED_ROUNDS or (last and state.version == 0):
            span = f"the last {MOST_WASTED_ROUNDS} rounds" if state.version else "any round"
            raise RunError(
                f"nothing was merged in {span}. In round {state.round}, {round.waste()}. See "
                "schedule.deadline, schedule.quorum, clients.dropout and training.lr."
            )
