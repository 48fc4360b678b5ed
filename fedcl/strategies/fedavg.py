"""Federated averaging (McMahan et al. 2017): x = sum_i (n_i / n) x_i."""

from typing import ClassVar, Literal

from fedcl.core.tensors import Tensors
from fedcl.methods import Server, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean, discounted
from fedcl.methods.strategy import Growth
from fedcl.strategies.base import Strategy


class FedAvg(SummingStrategy, Strategy):
    """The mean of the clients' weights."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")
    growth: ClassVar[Growth | None] = "common"

    weighting: Literal["examples", "uniform"] = "examples"
    """Whether a client counts by its training rows, or all count alike. Choose the latter if large
    clients should not dominate."""

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        weight = update.examples if self.weighting == "examples" else 1
        return discounted(server, update), weight

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        return server.with_weights(total.result(server.weights))
