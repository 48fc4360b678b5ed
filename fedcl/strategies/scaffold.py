"""SCAFFOLD (Karimireddy et al. 2020), with its second update of the controls.

client:  steps with g - c_i + c;  after K steps  c_i += -c + mean of (g - c_i + c)
server:  x += mean of (y - x);    c += (1 / N) sum of the changes in c_i

The paper reads that mean off the distance moved, as (x - y) / (K lr), which holds for plain SGD
alone. Adding up the gradients gives the same there, and holds for any optimiser.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from pydantic import PositiveFloat

from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.methods import Client, Layout, Penalty, Server, Step, Update, Visit
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean, combine, rebased, stepped
from fedcl.network import WEIGHTS, Payload, dense
from fedcl.network.bits.forms import Approximate, Form
from fedcl.strategies.base import Strategy


class Scaffold(SummingStrategy, Strategy):
    """Corrects each client's gradient by how it has differed from everyone's."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example",)
    stores: ClassVar[str] = "a control for each weight"
    reveals: ClassVar[str] = "its weights and its mean gradient"
    uploads: ClassVar[tuple[str, ...]] = (WEIGHTS, "control")

    server_lr: PositiveFloat = 1.0
    """The server's step along the clients' mean change. Lower it if the global model oscillates."""

    def forms(self, layout: Layout) -> Mapping[str, Form | None]:
        """The server adds up the controls' changes, so all that one leaves out must come later."""
        return {"control": Approximate(carried=1.0)}

    def send(self, server: Server, visit: Visit) -> Payload:
        return {WEIGHTS: server.weights, "control": _control(server)}

    def receive(self, client: Client, payload: Payload) -> Client:
        c = dense(payload, "control")
        c_i = client.state.get("own") or _zeros(c)
        return super().receive(client, payload).remember(server=c, own=c_i)

    def penalty(self, client: Client) -> Penalty:
        return Penalty.linear(combine([client.state["server"], client.state["own"]], [1, -1]))

    def step_inputs(self, client: Client) -> Tensors:
        return _zeros(client.state["server"])

    def after_step(self, step: Step, gradients: Tensors, moved: Tensors) -> Tensors:
        # A frozen tensor has no gradient, and a private one has no control.
        return {n: total + gradients[n] for n, total in step.inputs.items() if n in gradients}

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        change = combine([inputs, client.state["server"]], [1 / client.steps, -1])
        c_i = combine([client.state["own"], change], [1, 1])
        return client.remember(server={}, own=c_i, change=change)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        upload: Payload = {WEIGHTS: client.shared, "control": client.state["change"]}
        return client.remember(change={}), upload

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        return rebased(server, update) | nest("control", dense(update.payload, "control")), 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        changes = unnest("control", total.sums())
        c = combine([_control(server), changes], [1, 1 / server.clients])
        return stepped(server, total.result({}), self.server_lr).remember(control=c)


def _control(server: Server) -> Tensors:
    return server.state.get("control") or _zeros(server.parameters)


def _zeros(like: Tensors) -> Tensors:
    return {name: torch.zeros_like(tensor) for name, tensor in like.items()}
