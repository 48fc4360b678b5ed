"""Training under `privacy.noise: distributed`: one step in each round, which the server takes.

client:  sends the sum of all its rows' clipped gradients, with its share of the noise
server:  divides the secure sum by the declared rows, and takes one step of `training.optimizer`
"""

from typing import ClassVar, Self

import torch
from pydantic import PrivateAttr
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.methods import Client, Server, Step, Update
from fedcl.methods.aggregation import SummingStrategy
from fedcl.methods.averaging import RunningMean
from fedcl.methods.strategy import mismatch
from fedcl.network import Payload, dense
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.shares import with_share_of_noise
from fedcl.strategies.base import Strategy

GRADIENT = "gradient"
RATE = "rate"


class SummedStep(SummingStrategy, Strategy):
    """What FedAvg and FedProx come to when each client takes one step on all of its rows."""

    reveals: ClassVar[str] = "the sum of its clipped gradients, with a share of the noise"
    uploads: ClassVar[tuple[str, ...]] = (GRADIENT, RATE)

    _mechanism: Mechanism = PrivateAttr()

    @classmethod
    def in_place_of(cls, kind: str, mechanism: Mechanism) -> Self:
        """The form of the strategy of this name."""
        strategy = cls(kind=kind)
        strategy._mechanism = mechanism
        return strategy

    # The client

    def step_inputs(self, client: Client) -> Tensors:
        parameters = client.shared_parameters(client.weights)
        return {name: torch.zeros_like(tensor) for name, tensor in parameters.items()}

    def after_step(self, step: Step, gradients: Tensors, moved: Tensors) -> Tensors:
        return {name: gradients[name] for name in step.inputs if name in gradients}

    def end_round(self, client: Client, inputs: Tensors) -> Client:
        """The client's own step had no noise, so nothing of it may stay in its weights."""
        mechanism = self._mechanism
        random = mechanism.randomness("share", client.id, client.round)
        sums = [total.double() / mechanism.clip for total in inputs.values()]
        noisy = dict(zip(inputs, with_share_of_noise(mechanism, sums, 1, random), strict=True))
        return client.with_weights(client.received).remember(gradient=noisy)

    def reply(self, client: Client) -> tuple[Client, Payload]:
        rate = torch.tensor(client.lr, dtype=torch.float64, device=client.layout.device)
        upload: Payload = {GRADIENT: client.state["gradient"], RATE: {RATE: rate}}
        return client.remember(gradient={}), upload

    # The server

    def fault(self, server: Server, payload: Payload) -> str | None:
        wanted = {name: tensor.double() for name, tensor in server.parameters.items()}
        return mismatch(payload[GRADIENT], wanted)

    def contribution(self, server: Server, update: Update) -> tuple[Tensors, float]:
        return nest(GRADIENT, dense(update.payload, GRADIENT)) | dense(update.payload, RATE), 1

    def apply_total(self, server: Server, total: RunningMean) -> Server:
        """The optimiser's state lasts for a task, since the next may have further outputs."""
        mechanism = self._mechanism
        mean = total.result({})
        tasks = server.position + 1 if mechanism.exposure.revisits else 1
        scale = mechanism.clip / mechanism.expected(tasks)
        weights = {name: tensor.clone() for name, tensor in server.parameters.items()}
        sums = unnest(GRADIENT, mean)
        gradients = [(sums[name] * scale).to(tensor) for name, tensor in weights.items()]
        state = server.state if server.state.get("position") == server.position else {}
        first, second = (
            [state[slot][name].clone() if state else 0 * tensor for name, tensor in weights.items()]
            for slot in ("first", "second")
        )
        steps = state.get("steps", 0)
        training = mechanism.training
        common = {"lr": float(mean[RATE]), "weight_decay": training.weight_decay, "maximize": False}
        theta = list(weights.values())
        if training.optimizer == "sgd":
            plain = {"dampening": 0.0, "nesterov": False}
            sgd(theta, gradients, first, momentum=training.momentum, **plain, **common)  # type: ignore[arg-type]
        else:
            counts = [torch.tensor(float(steps)) for _ in theta]
            usual = {"amsgrad": False, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8}
            usual["decoupled_weight_decay"] = training.optimizer == "adamw"
            adam(theta, gradients, first, second, [], counts, **usual, **common)  # type: ignore[arg-type]
        return server.with_weights(weights).remember(
            position=server.position,
            steps=steps + 1,
            first=dict(zip(weights, first, strict=True)),
            second=dict(zip(weights, second, strict=True)),
        )
