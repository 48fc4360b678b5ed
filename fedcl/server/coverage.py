"""Keeps a task from ending before it is trained.

A task is trained once one of its rounds has merged an update. Where clients upload once for each
task, it is trained only when every client that has rows in it is merged. Until then its last round
is played again. Clients that have left, are retired or have not joined by then are not waited for.
"""

from collections.abc import Callable, Collection

import numpy as np

from fedcl.core.errors import InputError, RunError
from fedcl.data import Indices
from fedcl.data.examples import Mask
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.state import ClientTable, CoordinatorState

MOST_ATTEMPTS = 20
"""A run is stopped when so many further rounds of a task in a row have not brought it nearer."""
MOST_NAMES = 10


class TaskUntrained(RunError):
    """A task cannot end. The coordinator's state is whole, and a resumed run tries again."""


def check_new_run(resolved: ResolvedScenario) -> None:
    """Raise InputError if a run from the start has a task that can never be trained."""
    start = CoordinatorState({}, ClientTable.blank(resolved.clients))
    Coverage(resolved, start, absent=()).check_plan()


class Coverage:
    """Knows whose updates a task still needs. `absent` are the real sites that do not answer."""

    def __init__(
        self, resolved: ResolvedScenario, state: CoordinatorState, absent: Collection[int]
    ) -> None:
        self._resolved = resolved
        self._timeline = resolved.timeline
        self._state = state
        self._table = state.client_table
        self._absent = absent
        self._last_round = resolved.last_rounds(state.retired)
        self.once = not resolved.strategy.trains
        """Whether clients upload once for each task."""
        self.smallest_sum = resolved.scenario.secure.smallest if resolved.scenario.secure else 1
        self._fewest_updates = max(self.smallest_sum, 1 if self.once else resolved.rules.quorum)

    @property
    def is_repeating(self) -> bool:
        """Whether the next round is a task's last one, played again."""
        return self._state.attempts > 0

    def unmerged(self) -> Mask:
        """The clients that have an upload to make in their current task, and are there for it in
        the next round or a later one."""
        stage = self._timeline.finished(self._table.clock)
        positions = np.minimum(stage, self._timeline.tasks - 1)
        there = self._joins_in_time(positions) & (self._state.round < self._last_round)
        unfinished = stage < self._timeline.tasks
        unmerged = ~self._state.is_merged(positions, self._resolved.roster)
        return unmerged & there & unfinished & self._uploads(positions)

    def holds_back(self, client: int) -> bool:
        """Whether a client that keeps its own clock must stay in its task."""
        position = int(self._timeline.finished(self._table.clock)[client])
        return not self._is_trained(position) and bool(self.unmerged()[client])

    def check_plan(self) -> None:
        """Raise InputError if a task that has not begun can never be trained."""
        resolved = self._resolved
        timeline = self._timeline
        if self.once and resolved.scenario.secure:
            lengths = np.diff(timeline.ends, prepend=0)
            if timeline.own_clock or ((lengths > 0) & (lengths != lengths.max(0))).any():
                raise InputError(
                    f"under '{resolved.strategy.kind}' a client uploads once for each task, and a "
                    "secure sum needs others to upload with it. Use 'shared'.",
                    "schedule.boundaries",
                )
        begun = timeline.begun(self._table.clock)
        for position in range(int(begun.min() if self.once else begun.max()), len(timeline.ends.T)):
            self._check_task(position, begun <= position)

    def advance_clocks(
        self, merged: bool, unable: Collection[int], note: Callable[[str], None]
    ) -> Mask:
        """Count the round that was just played towards the clients' tasks, unless that would end
        one too early. Returns the clients that are waited for.

        The `unable` clients have answered that their rows are too few to take a step on.
        """
        state = self._state
        table = self._table
        timeline = self._timeline
        awaited = np.zeros(self._resolved.clients, bool)
        if timeline.own_clock:  # Each job has moved its client's clock.
            return awaited
        stage = timeline.finished(table.clock)
        ending = timeline.finished(table.clock + 1) > stage
        for position in np.unique(stage[ending]).tolist():
            awaited |= self._awaited(position, ending & (stage == position), note)
        if awaited.any() and awaited.sum() == awaited[list(unable)].sum():
            note(f"No client has enough rows of {self._tasks(awaited, stage)} to train on it.")
            awaited[:] = False
        if awaited.any():
            state.attempts = 1 if merged and self.once else state.attempts + 1
            tasks = self._tasks(awaited, stage)
            note(f"The last round of {tasks} is played again, for updates that are still missing.")
        else:
            state.attempts = 0
            table.clock += 1
        return awaited

    def check_attempts(self, awaited: Mask, waste: str, real: bool) -> None:
        """Raise TaskUntrained once the attempts are used up. `waste` tells of the last round."""
        state = self._state
        if state.attempts <= MOST_ATTEMPTS:
            return
        state.attempts = 1
        tasks = self._tasks(awaited, self._timeline.finished(self._table.clock))
        cure = (
            "See schedule.deadline, schedule.quorum, clients.dropout and training.lr, or resume "
            "the run for further attempts."
        )
        if real:
            away = awaited & np.isin(np.arange(len(awaited)), list(self._absent))
            cure = "The sites' logs may say why."
            if away.any():
                cure = f"Start {self._clients(away)}, or use `fedcl retire` for any that has left."
            cure += " Start the server again and it will resume."
        if self._resolved.scenario.privacy and not self.once:
            cure += " A further round trains only if the privacy budget has room for it."
        raise TaskUntrained(
            f"{tasks} cannot end: nothing was merged from {self._clients(awaited)}, even in "
            f"{MOST_ATTEMPTS} further rounds. In round {state.round}, {waste}. {cure}"
        )

    def _check_task(self, position: int, ahead: Mask) -> None:
        positions = np.full(self._resolved.clients, position)
        able = ahead & self._uploads(positions)
        holders = able & (self._resolved.roster.sizes[:, position] > 0)
        if not holders.any():
            return
        if able.sum() < self._fewest_updates:
            secure = self._fewest_updates == self.smallest_sum
            cure = "Leave its rows out, or add them to another task." if secure else "Lower it."
            raise InputError(
                f"only {self._clients(able)} can upload in {self._tasks(holders, positions)}, and "
                f"a merge needs {self._fewest_updates}. {cure}",
                "secure_aggregation" if secure else "schedule.quorum",
            )
        if (able & self._joins_in_time(positions)).sum() < self._fewest_updates:
            raise InputError(
                f"too few of the clients that have rows in {self._tasks(holders, positions)} join "
                "before it is over. Let them join earlier, or raise schedule.rounds_per_task.",
                "clients.join",
            )

    def _is_trained(self, position: int) -> bool:
        """Whether the task at this position needs no particular client's update any more."""
        return position in self._state.trained and not self.once

    def _awaited(self, position: int, ending: Mask, note: Callable[[str], None]) -> Mask:
        """Those of the clients that are `ending` the task at `position` for whom it must go on."""
        resolved = self._resolved
        table = self._table
        round = self._state.round
        nobody = np.zeros(resolved.clients, bool)
        if self._is_trained(position):
            return nobody
        positions = np.full(resolved.clients, position)
        holders = resolved.roster.sizes[:, position] > 0
        if self.once:
            holders |= self._unheard(positions)
        holders &= self._uploads(positions) & ~self._state.is_merged(
            positions, self._resolved.roster
        )
        staying = (resolved.first_round <= round) & (round < self._last_round)
        ending_later = self._timeline.ends[:, position] > table.clock + 1
        missing = holders & ending
        if not missing.any() or (not self.once and (holders & staying & ending_later).any()):
            return nobody
        if (missing & staying).any() and (self.unmerged() & staying).sum() >= self._fewest_updates:
            awaited: Mask = missing & staying
            return awaited
        note(
            f"Nothing of {self._tasks(missing, positions)} was merged from "
            f"{self._clients(missing)}, because clients have left, are retired or had not joined."
        )
        return nobody

    def _uploads(self, positions: Indices) -> Mask:
        """The clients that have something to upload in the tasks at these `positions`."""
        scenario = self._resolved.scenario
        roster = self._resolved.roster
        able: Mask = positions < self._timeline.tasks
        if not scenario.privacy:  # Under that, a client without rows uploads noise.
            returns = any(part.overrides("positions") for part in scenario.learner.parts)
            rows = roster.sizes.cumsum(1) if returns else roster.sizes
            able &= (rows[np.arange(len(rows)), positions] > 0) | self._unheard(positions)
        if self.once:  # A task that recurs was uploaded the first time.
            for client in np.flatnonzero(able & (positions > 0)).tolist():
                order = roster.orders[client]
                able[client] = order.index(order[positions[client]]) == positions[client]
        return able

    def _unheard(self, positions: Indices) -> Mask:
        """The sites that are away, and may not have told of their rows from these tasks on."""
        sizes = self._resolved.roster.sizes
        unheard = np.zeros(len(sizes), bool)
        for client in self._absent:
            unheard[client] = not sizes[client, positions[client] :].any()
        return unheard

    def _joins_in_time(self, positions: Indices) -> Mask:
        """The clients that join before their tasks at these `positions` are over."""
        ends = self._timeline.ends[np.arange(len(positions)), positions]
        last_rounds = self._state.round + ends - self._table.clock
        in_time: Mask = (self._resolved.first_round <= last_rounds) | self._timeline.own_clock
        return in_time

    def _tasks(self, clients: Mask, positions: Indices) -> str:
        orders = self._resolved.roster.orders
        tasks = self._resolved.catalog.tasks
        numbers = sorted({orders[c][positions[c]] for c in np.flatnonzero(clients).tolist()})
        return _listed("task", [f"'{tasks[number].name}'" for number in numbers])

    def _clients(self, clients: Mask) -> str:
        names = self._resolved.roster.names
        return _listed("client", [str(names[c]) for c in np.flatnonzero(clients).tolist()])


def _listed(noun: str, names: list[str]) -> str:
    text = ", ".join(names[:MOST_NAMES])
    if len(names) > MOST_NAMES:
        text += f" and {len(names) - MOST_NAMES:,} more"
    return f"{noun} {text}" if len(names) == 1 else f"{noun}s {text}"
