"""Federated averaging (McMahan et al. 2017): x = sum_i (n_i / n) x_i."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from fedcl.flower.strategy import Strategy
from fedcl.methods.aggregation import average_common
from fedcl.methods.growth import Growth
from fedcl.methods.server import Server, Update


class FedAvg(Strategy):
    """The mean of the clients' weights."""

    growth: ClassVar[Growth | None] = "common"

    weighting: Literal["examples", "uniform"] = "examples"
    """Whether a client counts by its training rows, or all count alike."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        weights = [update.examples if self.weighting == "examples" else 1 for update in updates]
        return server.with_weights(average_common(server, updates, weights))
