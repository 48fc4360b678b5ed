"""FedCurv (Shoham et al. 2019): EWC between clients.

Client i adds  lambda sum over j != i of F_j (theta - theta_j)^2,  from the last round. With
u = sum F_j and v = sum F_j (theta_j - x), where x is the model that it is sent, that is up to a
constant  lambda u (theta - x - v / u)^2.  Measuring v from x keeps rounding out of the anchor.
"""

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveInt

from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.methods import Client, Layout, Penalty, Server, Update, Visit
from fedcl.methods.aggregation import HasSummedForm, SummingStrategy
from fedcl.methods.averaging import RunningMean, average, combine
from fedcl.methods.strategy import UsualValues
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.network.bits.forms import Form, Importance, Weighted
from fedcl.strategies.base import Strategy


class FedCurv(HasSummedForm, Strategy):
    """Holds each client's weights near the other clients', as firmly as these depend on them."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    reveals: ClassVar[str] = "its weights and their Fisher information"
    uploads: ClassVar[tuple[str, ...]] = (WEIGHTS, "fisher")

    strength: NonNegativeFloat = 1.0
    """The weight of the curvature penalty (lambda in the paper). Raise it if clients drift apart;
    at 0 this is plain averaging."""
    examples: PositiveInt | None = None
    """How many of a client's rows its Fisher is estimated on. By default all. Set it to save time
    on large clients."""

    def forms(self, layout: Layout) -> Mapping[str, Form | None]:
        return {"fisher": Importance(), "pull": Weighted(by="fisher")}

    def usual_values(self, layout: Layout, shared: Tensors) -> UsualValues:
        parts = super().usual_values(layout, shared).up
        return UsualValues(up=parts, down={**parts, "pull": parts["fisher"]})

    def send(self, server: Server, visit: Visit) -> Payload:
        if not server.state:
            return {WEIGHTS: server.weights}
        u = server.state["u"]
        v = server.state["v"]
        if last_term := server.state["terms"].get(str(visit.client)):
            # Coded downloads leave the global model a little short of the merged one.
            u, v = _without(last_term, u, v, server.state.get("x", server.weights))
        return {WEIGHTS: server.weights, "fisher": u, "pull": v}

    def receive(self, client: Client, payload: Payload) -> Client:
        u = dense(payload, "fisher")
        v = dense(payload, "pull")
        return super().receive(client, payload).remember(u=u, v=v)

    def penalty(self, client: Client) -> Penalty:
        # Rounding or a lossy codec can leave u at or below 0, where there is no pull.
        u = {name: value.clamp_min(0) for name, value in client.state["u"].items()}
        anchor = {
            name: client.received[name] + torch.where(u[name] > 1e-30, v / u[name], 0)
            for name, v in client.state["v"].items()
        }
        return Penalty.quadratic(self.strength, anchor, u)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        fisher = client.shared_parameters(client.fisher("true", self.examples))
        return client.remember(u={}, v={}), {WEIGHTS: client.shared, "fisher": fisher}

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        server = server.with_weights(average(server, updates, [1] * len(updates)))
        new = {
            str(update.client): {"fisher": dense(update.payload, "fisher"), "theta": update.weights}
            for update in updates
        }
        # An asynchronous merge may hold a single update, so there the last round is taken to be
        # the latest update of each of the last `concurrency` clients.
        older = [item for item in server.state.get("terms", {}).items() if item[0] not in new]
        count = max(len(new), server.concurrency or 0)
        terms = dict([*older, *new.items()][-count:])
        u = combine([term["fisher"] for term in terms.values()], [1] * len(terms))
        v = combine([_pull(term, server.weights) for term in terms.values()], [1] * len(terms))
        return server.remember(terms=terms, u=u, v=v, x=server.weights)

    def summed(self) -> SummingStrategy:
        return SummedFedCurv(**dict(self))


class SummedFedCurv(SummingStrategy, FedCurv):
    """FedCurv for a server that sees only sums. As in the paper, each client uploads its part of v
    as well, and takes its own term out of the sums that it is sent."""

    stores: ClassVar[str] = "its last weights and their Fisher information"

    def forms(self, layout: Layout) -> Mapping[str, Form | None]:
        """A client's own term can be nearly all of a sum, so any rounding would spoil the rest."""
        return {"fisher": None, "pull": None}

    def send(self, server: Server, visit: Visit) -> Payload:
        if not server.state:
            return {WEIGHTS: server.weights}
        included = {"own": torch.tensor([visit.seen == server.state["round"]])}
        sums = {"fisher": server.state["u"], "pull": server.state["v"], "included": included}
        return {WEIGHTS: server.weights, **sums}

    def receive(self, client: Client, payload: Payload) -> Client:
        client = super().receive(client, payload)
        if not dense(payload, "included").get("own", False):
            return client
        state = client.state
        u, v = _without(state["term"], state["u"], state["v"], client.weights)
        return client.remember(u=u, v=v)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        client, upload = super().reply(client)
        term = _term(dense(upload, "fisher"), client.shared)
        return client.remember(term=term), upload

    @property
    def precise_sums(self) -> Mapping[str, Literal[64, 128]]:
        return {"fisher": 64, "pull": 64}

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        term = _term(dense(update.payload, "fisher"), update.weights)
        sums = nest("fisher", term["fisher"]) | nest("pull", _pull(term, update.start))
        return update.weights | sums, 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        sums = total.sums()
        start = server.weights
        server = server.with_weights({n: t for n, t in total.result({}).items() if n in start})
        # The clients have measured v from the last model, and the next ones need it from this one.
        u = unnest("fisher", sums)
        moved = _pull({"fisher": u, "theta": server.weights}, start)
        v = combine([unnest("pull", sums), moved], [1, -1])
        return server.remember(u=u, v=v, round=server.round)


def _term(fisher: Tensors, theta: Tensors) -> dict[str, Tensors]:
    """A client's term in the sums. It leaves out the tensors that rest in the client's task."""
    return {"fisher": {name: f for name, f in fisher.items() if name in theta}, "theta": theta}


def _pull(term: dict[str, Tensors], x: Tensors) -> Tensors:
    return {name: (term["theta"][name] - x[name]).mul_(f) for name, f in term["fisher"].items()}


def _without(
    term: dict[str, Tensors], u: Tensors, v: Tensors, x: Tensors
) -> tuple[Tensors, Tensors]:
    # Clients on other tasks may have added tensors that this term lacks.
    others_u = {name: u[name] - f for name, f in term["fisher"].items()}
    others_v = {name: v[name] - pull for name, pull in _pull(term, x).items()}
    return u | others_u, v | others_v
