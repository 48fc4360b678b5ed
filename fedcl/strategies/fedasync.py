"""FedAsync (Xie et al. 2019): on each arrival

x = (1 - a) x + a x_client,    a = alpha s(staleness)
"""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedcl.methods import Server, Update
from fedcl.methods.averaging import mix
from fedcl.strategies.base import Strategy


class FedAsync(Strategy):
    """Mixes each update into the model as it comes."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    alpha: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The share that a fresh update gets in the new model. Lower it if the global model
    oscillates."""
    discount: Literal["polynomial", "constant", "hinge"] = "polynomial"
    """How that share falls with staleness s. `polynomial` is (1 + s)^-1/2, `constant` is 1, and
    `hinge` is 1 up to s = 4 and then 1 / (10 (s - 4) + 1). Choose `hinge` to all but ignore very
    late updates."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        for update in updates:
            share = self.alpha * self._discount_of(update)
            server = server.with_weights(mix([server.weights, update.weights], [1 - share, share]))
        return server

    def _discount_of(self, update: Update) -> float:
        if self.discount == "polynomial":
            return update.freshness
        if self.discount == "hinge":
            return 1 / (10 * max(update.staleness - 4, 0) + 1)
        return 1
