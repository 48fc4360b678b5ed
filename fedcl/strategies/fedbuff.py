"""FedBuff (Nguyen et al. 2022): after K arrivals

    x += server_lr (1 / K) sum_i (1 + staleness_i)^-1/2 (end_i - start_i)

The divisor is the number of updates, not the sum of their discounts.
"""

from collections.abc import Sequence

from pydantic import PositiveFloat

from fedcl.flower.strategy import Strategy
from fedcl.methods import Server, Update
from fedcl.methods.averaging import add_changes


class FedBuff(Strategy):
    """Applies the mean change of a buffer of updates. `schedule.buffer` is K."""

    server_lr: PositiveFloat = 1.0
    """The server's step along the buffer's mean change. Lower it if the global model oscillates."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        return server.with_weights(add_changes(server, updates, self.server_lr))
