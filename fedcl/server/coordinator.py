"""Plays a run's rounds, and writes its tables as it goes."""

import time
from collections.abc import Iterator

import numpy as np

from fedcl.client.examiner import Legacy
from fedcl.core.errors import RunError
from fedcl.results import RunFolder, Watcher
from fedcl.server.evaluation import evaluate
from fedcl.server.inspection import inspect
from fedcl.server.plan import Plan
from fedcl.server.round import Round
from fedcl.server.runtime import Runtime
from fedcl.server.standing import Register, Standing

PATIENCE = 50
"""A run is stopped after this many rounds in a row whose work all went to waste."""


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        runtime: Runtime,
        folder: RunFolder,
        watch: Watcher,
        standing: Standing | None = None,
    ) -> None:
        self.plan, self.runtime, self.folder, self.watch = plan, runtime, folder, watch
        self.notes: dict[str, None] = {}
        initial = plan.layout.initial()
        self.standing = standing or Standing(
            {name: initial[name] for name in plan.shared}, Register.blank(plan.clients)
        )
        runtime.courier.now = self.standing.now
        runtime.courier.send(self.standing.flights)

    @property
    def finished(self) -> bool:
        """Whether every client has finished its tasks or left for good."""
        plan, standing = self.plan, self.standing
        done = plan.timeline.finished(standing.register.clock) == plan.timeline.tasks
        return bool((done | (plan.last_round <= standing.round)).all())

    def legacies(self) -> Iterator[tuple[int, Legacy]]:
        """The clients' own models, as the last evaluation scored them."""
        begun = self.plan.timeline.begun(self.standing.register.clock)
        return self.runtime.legacies(begun.tolist())

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes[text] = None
            self.watch.note(text)

    def step(self) -> None:
        """Play one round."""
        plan, standing = self.plan, self.standing
        if standing.round == 0:
            self.folder.append("evaluations", evaluate(plan, standing, self.runtime, False).rows)
        started = time.perf_counter()
        round = Round(plan, standing, self.runtime, self.note)
        round.play()
        last = self.finished
        if last:
            round.end_run()
        if used := inspect(plan, standing, self.runtime):
            self.folder.append("resources", used)
        rows, score, classified = evaluate(plan, standing, self.runtime, last)
        self.folder.append("messages", round.ledger.rows)
        if rows:
            self.folder.append("evaluations", rows)
        standing.classified = classified
        merged, sizes = round.merged, round.ledger.bytes
        loss = None
        if merged:
            loss = float(np.average([u.loss for u in merged], weights=[u.examples for u in merged]))
        row = (
            standing.round, len(merged), sizes["up"], sizes["down"], time.perf_counter() - started,
            standing.now, loss, score, sizes["peer"], sizes["wasted"],
            "merged" if merged else "skipped",
        )  # fmt: skip
        self.folder.append("rounds", [row])
        self.watch.round(standing.round, loss, score)
        self._check_progress(round, last)

    def _check_progress(self, round: Round, last: bool) -> None:
        standing = self.standing
        round.check_divergence()
        if round.merged:
            standing.barren = 0
        elif round.ledger.outcomes.keys() - {"empty"}:
            standing.barren += 1
        if standing.barren >= PATIENCE or (last and standing.version == 0):
            span = f"the last {PATIENCE} rounds" if standing.version else "any round"
            raise RunError(
                f"nothing was merged in {span}. In round {standing.round}, {round.waste()}. See "
                "schedule.deadline, schedule.quorum, clients.dropout and training.lr."
            )
