"""Before a Flower app's round: greets new nodes, and fits the run to the nodes and the call."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from flwr.serverapp import Grid

from fedcl.core.errors import InputError, RunError
from fedcl.flower.folder import AppFolder
from fedcl.flower.link import AppLink
from fedcl.flower.members import Members
from fedcl.flower.options import ServerOptions
from fedcl.flower.plain import PlainClients
from fedcl.flower.planning import resolve_app
from fedcl.flower.progress import Call, TaskPlan
from fedcl.methods import BaseStrategy
from fedcl.results import Watcher
from fedcl.scenario.comparison import changes, in_words
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.server.budget import open_budget
from fedcl.server.run import Run
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.router import NodeRouter, Request
from fedcl.sites.server.runtime import RemoteRuntime

POLL_S = 0.5
MOST_CAUSES = 5
_MAY_CHANGE = ("schedule.", "clients.", "training.", "evaluation.")
"""The sections in which a later call of `start` may differ from the run's earlier ones."""
_log = logging.getLogger("flwr")


class Gathering:
    """Holds the federation of a Flower app: its nodes, its plan and, from then on, its `run`."""

    run: Run
    runtime: RemoteRuntime

    def __init__(
        self, strategy: BaseStrategy, options: ServerOptions, folder: AppFolder, watch: Watcher
    ) -> None:
        self._strategy = strategy
        self._folder = folder
        self._watch = watch
        self.link = AppLink(PlainClients())
        self.members = Members(strategy, options, folder.run, folder.initial)
        # Asking for answers waits for them, so a node that has none is left out at once.
        self.router = NodeRouter(self.link, self.members, 0, Monitor(folder.files, _log.info))
        self.members.is_connected = self.router.presence.nodes.__contains__
        self.has_begun = False
        self.working: set[int] = set()
        """The clients that have a task in the next round, and are not retired."""
        self._plan = TaskPlan()
        self._planned_for: object = None
        if folder.saved:
            saved = folder.saved[0]
            self.members.restore(saved.catalog, saved.roster, folder.plain_clients)
            lengths = np.diff(saved.ends[saved.ends[:, -1].argmax()], prepend=0)
            clock = int(saved.state.client_table.clock.max())
            self._plan = TaskPlan(tuple(lengths.tolist()), clock)

    @property
    def plan(self) -> TaskPlan:
        """The tasks' lengths, with the run's present clock."""
        if not self.has_begun:
            return self._plan
        return replace(self._plan, clock=int(self.run.coordinator.state.client_table.clock.max()))

    def gather(self, grid: Grid, call: Call, timeout_s: float) -> None:
        """Make the run ready for a round of this call. Raises RunError if too few nodes are."""
        until = time.monotonic() + timeout_s
        needed = self.members.options.needed
        nodes = _await_nodes(grid, lambda found: len(found) >= needed, until, f"{needed} nodes")
        if len(nodes) < needed:
            raise RunError(f"waited {timeout_s:g} s for {needed} nodes, and {len(nodes)} came")
        plan = self._meet(grid, call, timeout_s)
        presence = self.router.presence
        # Nodes that are connected and fail are not waited for. Those that are gone may return.
        while len(self.working & presence.present) + len(self.link.problems) < self.quorum:
            missing = presence.label(self.working - presence.present)
            if not (found := _await_nodes(grid, partial(_has_new, nodes), until, missing)) - nodes:
                raise self.too_few(self.quorum)
            nodes = found
            plan = self._meet(grid, call, timeout_s)
        if len(presence.present) < needed:
            raise self.too_few(needed)
        self._replan(plan, call)

    def _meet(self, grid: Grid, call: Call, timeout_s: float) -> TaskPlan:
        """Hold the handshake with the nodes that need one. Returns the plan that follows."""
        members = self.members
        presence = self.router.presence
        known = set(presence.present)
        self.link.look(grid, timeout_s)
        self._exchange([])
        if call.opens:
            staying = [client for client in known & presence.present if self._has_terms(client)]
            self._exchange([members.ask_again(client) for client in sorted(staying)])
        members.settle_tasks()
        plan = self.plan.fitted(call, members.most_tasks)
        offers = [members.offer_terms(client, plan.lengths) for client in sorted(presence.present)]
        self._exchange([offer for offer in offers if offer])
        for client in set(range(len(members.clients))) - presence.present:
            self.router.give_up(client)
        self.working = members.having(plan.position) - presence.retired
        return plan

    def too_few(self, needed: int) -> RunError:
        """The error of a round that needs so many nodes, with why the others cannot take part."""
        present = len(self.working & self.router.presence.present)
        nodes = max(present + len(self.link.problems), len(self.working))
        return RunError(
            f"{present} of {nodes} nodes can take part, and a round needs {needed}. {self.causes()}"
        )

    def causes(self) -> str:
        """Why nodes have been left out of this round, as sentences."""
        problems = list(self.link.problems.items())[:MOST_CAUSES]
        return " ".join(f"Node {node}: {why}." for node, why in problems)

    @property
    def quorum(self) -> int:
        """How many of the `working` clients a round needs."""
        if not self.working:
            return 0
        return self.members.options.quorum or len(self.working) // 2 + 1

    def _has_terms(self, client: int) -> bool:
        return self.members.clients[client].terms is not None

    def _exchange(self, requests: list[Request]) -> None:
        """Deliver these requests and any greetings, and read all answers."""
        for request in requests:
            self.router.post(request)
        self.router.wait(lambda: self.link.is_idle and not self.router.busy)
        self.router.poll()  # It notices the nodes that the last answers have left out.

    def _replan(self, plan: TaskPlan, call: Call) -> None:
        members = self.members
        options = members.options
        roster = members.roster(len(plan.lengths))
        present = len(self.router.presence.present)
        sampled = max(int(options.fraction_train * present), options.min_train_nodes)
        if options.fraction_train == 1:
            sampled = len(roster.names)
        planned_for = (roster.names, roster.orders, members.catalog, plan.lengths, sampled)
        if not call.opens and planned_for == self._planned_for and plan == self.plan:
            return
        resolved = resolve_app(self._strategy, members, roster, plan, sampled)
        clocks = np.full(resolved.clients, plan.clock)
        if call.opens and (budget := open_budget(resolved, self._folder.files.path, _log.info)):
            budget.check_room(clocks)
        self.link.plain.resolved = resolved
        if not self.has_begun:
            self._begin(resolved)
        state = self.run.coordinator.state
        initial = resolved.layout.initial()
        # Methods may have tensors for each task. Those of added tasks have their first values.
        state.weights = {name: initial[name] for name in resolved.shared} | state.weights
        state.client_table = state.client_table.grown(resolved.clients)
        state.client_table.clock = clocks
        state.client_table.stage = resolved.timeline.finished(state.client_table.clock)
        self._plan = plan
        self._planned_for = planned_for
        self.run.replan(resolved, self.runtime)
        plain = [client for client, member in enumerate(members.clients) if member.tasks is None]
        self._folder.remember(plain, state.round + (call.rounds or 0))
        self.run.save_if_kept()

    def _begin(self, resolved: ResolvedScenario) -> None:
        saved = self._folder.saved
        if saved:
            found = changes(saved[0].scenario, resolved.filled)
            if found := [change for change in found if not change.key.startswith(_MAY_CHANGE)]:
                cause = f"{self._folder.files.path} holds another run: {in_words(found, 'that')}"
                raise InputError(f"{cause}. Choose another folder.", "out")
            table = saved[0].state.client_table
            saved[0].state.client_table = table.grown(resolved.clients)
        self.runtime = RemoteRuntime(resolved, self.router, self.members, np.inf, extends=False)
        self.run = Run(resolved, self.runtime, self._folder.files, self._watch, saved)
        self._folder.saved = None  # A model should not be held twice.
        self.has_begun = True


def _await_nodes(
    grid: Grid, suffice: Callable[[set[int]], bool], until: float, whom: str
) -> set[int]:
    """The connected nodes, once they `suffice` or the time is up."""
    said = False
    while not suffice(nodes := set(grid.get_node_ids())) and time.monotonic() < until:
        if not said:
            _log.warning("Waiting for %s. %d nodes are connected.", whom, len(nodes))
            said = True
        time.sleep(POLL_S)
    return nodes


def _has_new(known: set[int], connected: set[int]) -> bool:
    return bool(connected - known)
