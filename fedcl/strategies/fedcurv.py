"""FedCurv (Shoham et al. 2019): EWC between clients.

Client i adds  lambda sum over j != i of F_j (theta - theta_j)^2,  from the last round. With
u = sum F_j and v = sum F_j theta_j that is, up to a constant,  lambda u (theta - v / u)^2.
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt

from fedcl.client import Client, Penalty
from fedcl.client.method import dense
from fedcl.core.tensors import Tensors
from fedcl.network import WEIGHTS, Payload
from fedcl.strategies.server import Server, Update, Visit, average, mix
from fedcl.strategies.strategy import Strategy


class FedCurv(Strategy):
    """Holds each client's weights near the other clients', as firmly as these depend on them."""

    uploads: ClassVar[tuple[str, ...]] = (WEIGHTS, "fisher")

    strength: NonNegativeFloat = 1.0
    """lambda."""
    examples: PositiveInt | None = None
    """How many of a client's rows its Fisher is estimated on. By default all."""

    def send(self, server: Server, visit: Visit) -> Payload:
        if not server.state:
            return {WEIGHTS: server.weights}
        u, v = server.state["u"], server.state["v"]
        if own := server.state["terms"].get(str(visit.client)):
            u = {name: u[name] - own["u"][name] for name in u}
            v = {name: v[name] - own["v"][name] for name in v}
        return {WEIGHTS: server.weights, "fisher": u, "fisher_weights": v}

    def receive(self, client: Client, payload: Payload) -> Client:
        u, v = dense(payload, "fisher"), dense(payload, "fisher_weights")
        return super().receive(client, payload).remember(u=u, v=v)

    def penalty(self, client: Client) -> Penalty:
        # Rounding or a lossy codec can leave u at or below 0, where there is no pull.
        u = {name: value.clamp_min(0) for name, value in client.state["u"].items()}
        anchor = {
            name: torch.where(u[name] > 1e-30, v / u[name], 0)
            for name, v in client.state["v"].items()
        }
        return Penalty.quadratic(self.strength, anchor, u)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        fisher = client.shared_parameters(client.fisher("true", self.examples))
        return client.remember(u={}, v={}), {WEIGHTS: client.shared, "fisher": fisher}

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        new = {str(update.client): _term(update) for update in updates}
        # An asynchronous merge may hold a single update, so there the last round is taken to be
        # the latest update of each of the last `concurrency` clients.
        older = [item for item in server.state.get("terms", {}).items() if item[0] not in new]
        terms = dict([*older, *new.items()][-max(len(new), server.concurrency or 0) :])
        u, v = (mix([term[key] for term in terms.values()], [1] * len(terms)) for key in "uv")
        mean = average(server, updates, [1] * len(updates))
        return server.with_weights(mean).remember(terms=terms, u=u, v=v)


def _term(update: Update) -> dict[str, Tensors]:
    fisher, weights = dense(update.payload, "fisher"), update.weights
    return {"u": fisher, "v": {name: f * weights[name] for name, f in fisher.items()}}
