"""Flower's `Strategy` interface, as the third door into the coordinator."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as FlowerStrategy

from fedcl.core.errors import InputError, RunError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.flower.options import ServerOptions
from fedcl.flower.progress import POSITION, Call, setting
from fedcl.flower.server import FlowerServer, MajorityLost
from fedcl.sites.server.runtime import REPLAYS
from fedcl.strategies.base import TIMEOUT_S, Strategy

_log = logging.getLogger("flwr")


class StrategyEntry:
    """What one strategy object holds in a Flower app: its options, its call and its federation."""

    def __init__(self, strategy: Strategy, options: Mapping[str, Any]) -> None:
        self._strategy = strategy
        self._options = ServerOptions().changed(options)
        self._server: FlowerServer | None = None
        self._timeout_s = TIMEOUT_S
        self._last_round: int | None = None
        """The number of rounds of the call of `start` that is under way."""
        self._send_again: Callable[[], Iterable[Message]] | None = None

    @explaining_out_of_memory()
    def start(
        self,
        grid: Grid,
        initial: ArrayRecord,
        rounds: int,
        timeout_s: float,
        options: Mapping[str, Any],
        **arguments: Any,
    ) -> Result:
        """Run Flower's loop, with its own further `arguments`."""
        changed = self._options.changed(options)
        if self._server and changed.out != self._options.out:
            raise InputError("a strategy object keeps to one folder. Make a new one.", "out")
        self._options = changed
        if self._server is None:
            self._server = FlowerServer(self._strategy, changed, initial)
            rounds = self._rounds_to_play(self._server, rounds, arguments["train_config"] or {})
        self._last_round = rounds
        self._timeout_s = timeout_s
        try:
            result = FlowerStrategy.start(
                self._strategy, grid, initial, rounds, timeout_s, **arguments
            )
        finally:
            self._last_round = None
            self._send_again = None
            self._running().release()
        result.arrays = result.arrays or initial
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> list[Message]:
        """Open a round."""
        left = None if self._last_round is None else self._last_round - server_round + 1
        call = Call.of(config, opens=server_round == 1, rounds=left)
        if self._server is None or self._starts_over(self._server, call):
            self._server = FlowerServer(self._strategy, self._options, arrays)
        self._server.gathering.members.options = self._options

        def send_again() -> Iterable[Message]:
            messages = self._strategy.configure_train(server_round, arrays, config, grid)
            return grid.send_and_receive(messages, timeout=self._timeout_s)

        # A wrapper would not see the replies to a round that is played again behind its back.
        self._send_again = None if left is None else send_again
        settings = {**config, **self._strategy.flower_config(), "server-round": server_round}
        return self._server.configure_train(arrays, settings, grid, call, self._timeout_s)

    def aggregate_train(self, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Merge a round. One that too few nodes answered is played again, as under `serve`."""
        for _ in range(REPLAYS):
            try:
                return self._running().aggregate_train(replies)
            except MajorityLost as error:
                if self._send_again is None:
                    raise
                _log.warning("The round is played again, because %s", error)
            replies = self._send_again()
        return self._running().aggregate_train(replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord
    ) -> list[Message]:
        """Ask for the round's scores."""
        return self._running().configure_evaluate(arrays, {**config, "server-round": server_round})

    def aggregate_evaluate(self, replies: Iterable[Message]) -> MetricRecord | None:
        """Close a round."""
        return self._running().aggregate_evaluate(replies)

    def _rounds_to_play(self, server: FlowerServer, asked: int, config: Mapping[str, Any]) -> int:
        """A new server first completes a call that was cut short, unless it names another task."""
        owed = server.folder.rounds_owed
        if not owed or setting(config, POSITION, 0) not in (None, server.gathering.plan.position):
            return asked
        _log.warning("The last call was cut short, so this one plays its %d last rounds.", owed)
        return owed

    def _starts_over(self, server: FlowerServer, call: Call) -> bool:
        """Going back to task 0 begins a new federation, as does a first round that had failed."""
        gathering = server.gathering
        if not gathering.has_begun:
            return bool(gathering.link.problems)
        plan = gathering.plan
        has_gone_on = plan.clock > plan.lengths[0]
        return call.opens and call.position == 0 and has_gone_on and not server.folder.is_kept

    def _running(self) -> FlowerServer:
        if self._server is None:
            raise RunError("a round must begin with `configure_train`")
        return self._server
