"""Flower's own strategies, as `flower:FedAdam`, driven through real messages."""

import inspect
import logging
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Self, cast

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp import strategy as flower
from pydantic import ConfigDict, model_validator

from fedcl.core.errors import InputError, RunError, suggest
from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Penalty, Server, Update
from fedcl.methods.aggregation import HasSummedForm, SummingStrategy
from fedcl.methods.averaging import RunningMean, mix
from fedcl.network import WEIGHTS, records
from fedcl.strategies.base import Strategy

PREFIX = "flower:"
STOCK: dict[str, type[flower.FedAvg]] = {
    name: cls
    for name, cls in vars(flower).items()
    if isinstance(cls, type) and issubclass(cls, flower.FedAvg) and "Xgb" not in name
}
_OF_THE_MEAN = ("FedAvg", "FedAvgM", "FedProx", "FedAdagrad", "FedAdam", "FedYogi")
"""Those that read nothing of the updates but their mean."""
_ROBUST = ("FedMedian", "FedTrimmedAvg", "Krum", "MultiKrum", "Bulyan")
"""Those that are there to shut faulty updates out."""
_OF_THE_WEIGHTS = (*_OF_THE_MEAN, *_ROBUST)
"""Those that read nothing of the updates but their weights."""
# The schedule decides who trains, and the records' names are ours.
_RESERVED = re.compile("fraction_|min_|weighted_by|arrayrecord|configrecord|train_|evaluate_")


class Stock(HasSummedForm, Strategy):
    """Runs one of Flower's strategies, with that class's options.

    Flower's class merges the parameters. A robust one merges buffers with them, since one client's
    faulty statistics would ruin the model. Under any other, buffers are averaged by examples.
    """

    model_config = ConfigDict(extra="allow")
    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    schedules: ClassVar[tuple[str, ...]] = ("sync",)

    @model_validator(mode="after")
    def _check(self) -> Self:
        accepted = inspect.signature(self._class()).parameters
        known = [name for name in accepted if not _RESERVED.match(name)]
        for key in self.model_extra or {}:
            if key not in known:
                raise InputError(f"unknown key. {suggest(key, known)}", key)
        try:
            self._build(1)
        except (TypeError, ValueError) as error:
            raise InputError(f"Flower refuses these options: {error}") from error
        return self

    def breaks_privacy(self) -> str | None:
        if self._class().__name__ in _OF_THE_WEIGHTS:
            return None
        return "it merges by the clients' losses, which a private site does not send"

    def penalty(self, client: Client) -> Penalty:
        # Flower's FedProx only tells its clients mu. The term is theirs to add.
        mu = (self.model_extra or {}).get("proximal_mu", 0)
        return Penalty.quadratic(mu / 2, client.shared_parameters(client.received))

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        # Flower's object is rebuilt for each merge from its saved arrays, so that state stays data.
        strategy = self._build(len(updates))
        is_robust = self._class().__name__ in _ROBUST
        given = server.parameters
        if is_robust:
            sent_back = {name: server.weights[name] for name in updates[0].weights}
            given = given | {name: t for name, t in sent_back.items() if t.is_floating_point()}
        vars(strategy).update({name: _to_flower(value) for name, value in server.state.items()})
        records.ensure_identity()
        # Listing the nodes is all that `configure_train` asks of a grid.
        grid = cast(Grid, SimpleNamespace(get_node_ids=lambda: range(len(updates))))
        try:
            with _contained():
                current = records.to_record(given)
                sent = strategy.configure_train(server.round, current, ConfigRecord(), grid)
                by_node = {message.metadata.dst_node_id: message for message in sent}
                replies = [_reply(by_node[n], update, given) for n, update in enumerate(updates)]
                arrays, _ = strategy.aggregate_train(server.round, replies)
        except Exception as error:
            raise RunError(f"{self.kind} failed in round {server.round}: {error}") from error
        if arrays is None:
            raise RunError(f"{self.kind} cannot merge {len(updates)} updates. Sample more clients.")
        merged = {n: t.to(given[n]) for n, t in records.to_tensors(arrays).items()}
        total = sum(update.examples for update in updates)
        buffers = [{n: t for n, t in u.weights.items() if n not in given} for u in updates]
        merged |= mix(buffers, [update.examples / total for update in updates])
        for name in buffers[0]:
            # The largest count may be the faulty one.
            if is_robust and name.endswith("num_batches_tracked"):
                counts = torch.stack([counters[name] for counters in buffers])
                merged[name] = counts.median()
        kept = {name: _from_flower(value) for name, value in vars(strategy).items()}
        return server.with_weights(merged).remember(**{n: v for n, v in kept.items() if v})

    def summed(self) -> SummingStrategy | None:
        return SummedStock(**dict(self)) if self._class().__name__ in _OF_THE_MEAN else None

    def _class(self) -> type[flower.FedAvg]:
        return STOCK[self.kind.removeprefix(PREFIX)]

    def _build(self, nodes: int) -> flower.FedAvg:
        with _contained():
            return self._class()(
                min_train_nodes=nodes, min_available_nodes=nodes, **(self.model_extra or {})
            )


class SummedStock(SummingStrategy, Stock):
    """Gives Flower's class the clients' mean as the round's only update."""

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        return update.weights, update.examples

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        mean = Update(client=0, payload={WEIGHTS: server.weights | total.result({})}, examples=1)
        return Stock.merge(self, server, [mean])


def adapt(kind: str, folder: Path) -> type[Strategy] | None:
    """The class that wraps a `flower:Name` kind, or None for any other kind."""
    if not kind.startswith(PREFIX):
        return None
    if kind.removeprefix(PREFIX) not in STOCK:
        known = [PREFIX + name for name in STOCK]
        raise InputError(f"fedcl cannot run '{kind}'. {suggest(kind, known)}", "kind")
    return Stock


def _reply(message: Message, update: Update, names: Iterable[str]) -> Message:
    weights = update.weights
    arrays = records.to_record({name: weights[name] for name in names})
    metrics = MetricRecord({records.EXAMPLES: update.examples, "train_loss": update.loss})
    return Message(RecordDict({records.ARRAYS: arrays, "metrics": metrics}), reply_to=message)


@contextmanager
def _contained() -> Iterator[None]:
    """Silence Flower's log, and restore Python's global generator, from which Flower samples."""
    logger = logging.getLogger("flwr")
    state = random.getstate()
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
        random.setstate(state)


def _from_flower(value: Any) -> dict[str, Any] | None:
    """An attribute that holds arrays, as a tree of tensors. None for any other."""
    if isinstance(value, ArrayRecord):
        return {"record": records.to_tensors(value)}
    if not isinstance(value, dict | list) or not value:
        return None
    arrays = list(value.values()) if isinstance(value, dict) else value
    if not all(isinstance(array, np.ndarray | np.generic) for array in arrays):
        return None
    tensors = [torch.tensor(np.asarray(array)) for array in arrays]
    if isinstance(value, list):
        return {"list": tensors}
    return {"dict": dict(zip(value, tensors, strict=True))}


def _to_flower(saved: dict[str, Any]) -> Any:
    if "record" in saved:
        return records.to_record(saved["record"])
    if "list" in saved:
        return [tensor.cpu().numpy().copy() for tensor in saved["list"]]
    return {name: tensor.cpu().numpy().copy() for name, tensor in saved["dict"].items()}
