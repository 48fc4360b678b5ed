"""Flower's `Strategy` interface, on top of a strategy's hooks."""

import logging
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result
from flwr.serverapp.strategy import Strategy as FlowerStrategy
from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from fedcl.methods import BaseStrategy

if TYPE_CHECKING:
    from fedcl.flower.entry import StrategyEntry

TIMEOUT_S = 3600.0
_NODE_SAMPLING = {
    "fraction_train",
    "fraction_evaluate",
    "min_train_nodes",
    "min_evaluate_nodes",
    "min_available_nodes",
}
"""Flower's usual options, which a strategy takes when it is made."""
_log = logging.getLogger("flwr")


class Strategy(BaseStrategy, FlowerStrategy):
    """The base class of every strategy. `BaseStrategy` has the hooks to write.

    The methods here make it a Flower strategy too, for use in any `ServerApp`. One object holds
    one federation, and each call of `start` goes on from the last.
    """

    _entry: "StrategyEntry | None" = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _take_flowers_options(cls, given: Any, build: ModelWrapValidatorHandler[Self]) -> Self:
        """They are no fields, because a scenario, which always gives `kind`, has its own."""
        if not isinstance(given, dict) or "kind" in given:
            return build(given)
        theirs = given.keys() & _NODE_SAMPLING - cls.model_fields.keys()
        strategy = build({key: value for key, value in given.items() if key not in theirs})
        if theirs:
            strategy._flower({key: given[key] for key in theirs})
        return strategy

    def flower_config(self) -> dict[str, float]:
        """The settings that a plain Flower client needs in order to follow this strategy."""
        return {}

    def start(  # noqa: PLR0917 (Flower fixes the signature)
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
        return self._flower().start(
            grid,
            initial_arrays,
            num_rounds,
            timeout,
            options,
            train_config=train_config,
            evaluate_config=evaluate_config,
            evaluate_fn=evaluate_fn,
        )

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Greet new nodes, sample clients, and build the message of each one's job."""
        return self._flower().configure_train(server_round, arrays, config, grid)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Merge the usable replies. Returns the `state_dict`, and the round's loss and bytes."""
        return self._flower().aggregate_train(replies)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Build the messages that ask clients to score their tasks so far."""
        return self._flower().configure_evaluate(server_round, arrays, config)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The clients' mean score on their tasks so far, and their mean forgetting."""
        return self._flower().aggregate_evaluate(replies)

    def summary(self) -> None:
        """Log the strategy and its options."""
        _log.info("\t%r", self)

    def _flower(self, options: Mapping[str, Any] | None = None) -> "StrategyEntry":
        # The one import that points up the layers. A strategy is only ever started from above.
        from fedcl.flower.entry import StrategyEntry

        if self._entry is None:
            self._entry = StrategyEntry(self, options or {})
        return self._entry
