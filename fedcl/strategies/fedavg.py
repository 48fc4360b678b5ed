"""Federated averaging (McMahan et al. 2017): x = sum_i (n_i / n) x_i."""

from collections.abc import Sequence
from typing import Literal

from fedcl.strategies.server import Server, Update, average
from fedcl.strategies.strategy import Strategy


class FedAvg(Strategy):
    """The mean of the clients' weights."""

    weighting: Literal["examples", "uniform"] = "examples"
    """Whether a client counts by its training rows, or all count alike."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        weights = [update.examples if self.weighting == "examples" else 1 for update in updates]
        return server.with_weights(average(server, updates, weights))
