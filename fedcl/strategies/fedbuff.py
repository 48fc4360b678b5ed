"""FedBuff (Nguyen et al. 2022): after K arrivals

    x += server_lr (1 / K) sum_i (1 + staleness_i)^-1/2 (end_i - start_i)

The divisor is the number of updates, not the sum of their discounts.
"""

from typing import ClassVar

from pydantic import PositiveFloat

from fedcl.core.tensors import Tensors
from fedcl.methods import Server, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean, rebased, stepped
from fedcl.strategies.base import Strategy


class FedBuff(SummingStrategy, Strategy):
    """Applies the mean change of a buffer of updates. `schedule.buffer` is K."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    server_lr: PositiveFloat = 1.0
    """The server's step along the buffer's mean change. Lower it if the global model oscillates."""

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        return rebased(server, update), 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        return stepped(server, total.result({}), self.server_lr)
