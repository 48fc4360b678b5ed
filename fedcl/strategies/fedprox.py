"""FedProx (Li et al. 2020): FedAvg, with (mu / 2) |theta - theta_global|^2 added to the loss."""

from typing import ClassVar

from pydantic import NonNegativeFloat

from fedcl.methods import Client, Penalty
from fedcl.methods.strategy import Growth
from fedcl.strategies.fedavg import FedAvg


class FedProx(FedAvg):
    """Holds each client near the model that it was sent."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")
    growth: ClassVar[Growth | None] = "common"

    mu: NonNegativeFloat = 0.01
    """The weight of the proximal term. Raise it if clients drift apart; at 0 this is FedAvg."""

    def penalty(self, client: Client) -> Penalty:
        return Penalty.quadratic(self.mu / 2, client.shared_parameters(client.received))

    def flower_config(self) -> dict[str, float]:
        return {"proximal-mu": self.mu}
