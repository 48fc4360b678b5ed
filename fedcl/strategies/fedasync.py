"""FedAsync (Xie et al. 2019): on each arrival

x = (1 - a) x + a x_client,    a = alpha s(staleness)
"""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from fedcl.flower.strategy import Strategy
from fedcl.methods import Server, Update
from fedcl.methods.averaging import mix


class FedAsync(Strategy):
    """Mixes each update into the model as it comes."""

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The share of a fresh update."""
    discount: Literal["polynomial", "constant", "hinge"] = "polynomial"
    """s: (1 + staleness)^-1/2; 1; or 1 up to 4 and then 1 / (10 (staleness - 4) + 1)."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        for update in updates:
            hinge = 1 / (10 * max(update.staleness - 4, 0) + 1)
            s = {"polynomial": update.freshness, "constant": 1, "hinge": hinge}[self.discount]
            a = self.alpha * s
            server = server.with_weights(mix([server.weights, update.weights], [1 - a, a]))
        return server
