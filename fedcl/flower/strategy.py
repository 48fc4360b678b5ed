"""Flower's `Strategy` interface, on top of a strategy's hooks."""

import logging
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from fedcl.core.errors import RunError
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.flower.options import NodeSampling, ServerOptions
from fedcl.flower.progress import POSITION, setting
from fedcl.methods import BaseStrategy

if TYPE_CHECKING:
    from fedcl.flower.server import FlowerServer

TIMEOUT_S = 3600.0
_log = logging.getLogger("flwr")


class Strategy(BaseStrategy, FlowerStrategy):
    """The base class of every strategy. `BaseStrategy` has the hooks to write.

    The methods here make it a Flower strategy too, for use in any `ServerApp`. One object holds
    one federation, and each call of `start` goes on from the last.
    """

    _options: ServerOptions = PrivateAttr(default_factory=ServerOptions)
    _server: "FlowerServer | None" = PrivateAttr(None)
    _last_round: int | None = PrivateAttr(None)
    _timeout_s: float = PrivateAttr(TIMEOUT_S)

    @model_validator(mode="wrap")
    @classmethod
    def _take_flowers_options(cls, given: Any, build: ModelWrapValidatorHandler[Self]) -> Self:
        """They are no fields, because a scenario, which always gives `kind`, has its own."""
        if not isinstance(given, dict) or "kind" in given:
            return build(given)
        theirs = given.keys() & NodeSampling.model_fields.keys() - cls.model_fields.keys()
        strategy = build({key: value for key, value in given.items() if key not in theirs})
        strategy._options = strategy._options.changed({key: given[key] for key in theirs})
        return strategy

    def flower_config(self) -> dict[str, float]:
        """The settings that a plain Flower client needs in order to follow this strategy."""
        return {}

    @explaining_out_of_memory()
    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = TIMEOUT_S,
        train_config: ConfigRecord | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
        **options: Any,
    ) -> Result:
        """Run Flower's loop. `options` are those of `ServerOptions`, and hold for later calls too.

        `train_config["rounds-per-task"]` says how long a task lasts; by default it is one call.
        """
        self._options = self._options.changed(options)
        self._last_round, self._timeout_s = num_rounds, timeout
        try:
            result = super().start(
                grid, initial_arrays, num_rounds, timeout, train_config, evaluate_config,
                evaluate_fn,
            )  # fmt: skip
        finally:
            self._last_round = None
        result.arrays = result.arrays or initial_arrays
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Greet new nodes, sample clients, and build the message of each one's job."""
        # Imported here, so that naming a strategy does not load the coordinator and the trainer.
        from fedcl.flower.server import FlowerServer

        opens, server = server_round == 1, self._server
        left = None if self._last_round is None else self._last_round - server_round
        again = opens and setting(config, POSITION, 0) == 0 and server and server.progress.position
        if server is None or again or not server.members.model:
            server = self._server = FlowerServer(self, arrays)
        settings = {**config, **self.flower_config(), "server-round": server_round}
        return server.configure_train(
            arrays, settings, grid, self._options, opens, left, self._timeout_s
        )

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Merge the usable replies. Returns the `state_dict`, and the round's loss and bytes."""
        return self._running().aggregate_train(replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Build the messages that ask clients to score their tasks so far."""
        server, settings = self._running(), {**config, "server-round": server_round}
        server.adopt(arrays)
        position = server.progress.position
        return server.scorer.messages(
            server.resolved, server.state, position, arrays, settings, self._options
        )

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The clients' mean score on their tasks so far, and their mean forgetting."""
        server = self._running()
        return server.scorer.metrics(server.resolved, replies)

    def summary(self) -> None:
        """Log the strategy and its options."""
        _log.info("\t%r", self)

    def _running(self) -> "FlowerServer":
        if self._server is None:
            raise RunError("a round must begin with `configure_train`")
        return self._server
