"""Expert Gate (Aljundi et al. 2017).

Each task has an expert, which is a whole model, and an undercomplete autoencoder. A row goes to
the expert whose autoencoder reconstructs it best. A new expert starts from the most related one:
that whose autoencoder reconstructs the new task best.
"""

from typing import Any, ClassVar

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from fedcl.core.tensors import Tensors, nest, unnest
from fedcl.learners.isolation.base import PerTaskSetup, trained_names
from fedcl.learners.shared.requirements import refuse_tokens
from fedcl.methods import Client, Frozen, Layout, Method, Passes, Sample, Training, fit
from fedcl.methods.capabilities import has
from fedcl.methods.growth import overlay
from fedcl.objectives.base import Objective

_BATCH = 64
_PROBE = 256
_CHUNK = 1024
_CLOSED = -1e4
"""Added to the logits that an expert lacks. It is finite, as a logit mask may close all others."""


class ExpertGate(PerTaskSetup):
    """A model for each task, and autoencoders that tell which of them a row is for."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    stores: ClassVar[str] = "a model and an autoencoder for each task"

    code: PositiveInt = 100
    """An autoencoder's hidden units, up to half as many as it has inputs. Lower it if the
    autoencoders reconstruct each other's tasks too well."""
    steps: PositiveInt = 100
    """The steps of Adam that train an autoencoder, on 64 rows each. Raise it if rows go to the
    wrong task's model."""
    lr: PositiveFloat = 0.003
    """The learning rate of those steps. Lower it if they are unstable."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        refuse_tokens(self.kind, layout)
        return super().review(layout, training)

    def refuses(self, other: Method) -> str | None:
        if has(other, "private", "frozen"):
            return "an expert is a whole model that the clients train together. Use it alone."
        return super().refuses(other)

    def set_up_task(self, client: Client) -> Tensors:
        x = client.examples(_PROBE).x
        if not (len(x) and _gates(client.weights)):
            return {}
        related = _gates(client.weights)[int(_errors(client.weights, x).mean(1).argmin())]
        expert = unnest(f"expert{related}", client.weights)
        # An extension of the run may have added outputs since.
        return {name: overlay(client.weights[name], tensor) for name, tensor in expert.items()}

    def start_round(self, client: Client) -> Client:
        client = super().start_round(client)
        if client.position in _gates(client.weights):
            return client
        rows = client.examples(self.steps * _BATCH)
        if not len(rows):
            return client
        open_outputs = client.outputs([client.position]).to(client.layout.dtype)
        gate = self._autoencoder(client, rows) | {"open": open_outputs}
        return client.with_weights(nest(f"gate{client.position}", gate))

    def end_task(self, client: Client) -> Client:
        if client.position not in _gates(client.weights):
            return client
        expert = {name: client.weights[name] for name in trained_names(client.layout)}
        return client.with_weights(nest(f"expert{client.position}", expert))

    def frozen(self, client: Client) -> Frozen:
        return {name: True for name in client.weights if name not in client.layout.initial()}

    def predict(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        if not _gates(weights):
            return net(weights, x)
        chosen = _errors(weights, x).argmin(0)
        width = net.layout.catalog.outputs
        outputs = x.new_zeros(())
        for place, position in enumerate(_gates(weights)):
            # The current task has no copy yet: its expert is the model itself.
            logits = net(weights | unnest(f"expert{position}", weights), x)
            is_open = weights[f"gate{position}/open"]
            # An extension of the run adds outputs.
            logits = functional.pad(logits, (0, width - logits.shape[-1]))
            is_open = functional.pad(is_open, (0, width - is_open.shape[-1]))
            answer = _answer(net.layout.objective, logits, is_open)
            outputs = torch.where(chosen[:, None] == place, answer, outputs)
        return outputs

    def tables(self, client: Client) -> dict[str, list[dict[str, Any]]]:
        context = client.context
        gates = _gates(client.weights)
        table = []
        for place, position in enumerate(gates):
            task = context.catalog.tasks[context.roster.orders[client.id][position]].name
            for split in ("validation", "test"):
                rows = context.rows(client.id, [position], split)
                right = 0
                for start in range(0, len(rows), _CHUNK):
                    x = context.fetch(rows[start : start + _CHUNK])[0]
                    right += int((_errors(client.weights, x).argmin(0) == place).sum())
                if count := len(rows):
                    row = {"task": task, "split": split, "examples": count}
                    table.append(row | {"accuracy": right / count})
        return {"routing": table} if table else {}

    def _autoencoder(self, client: Client, rows: Sample) -> Tensors:
        draw = client.generator("autoencoder")
        mean = _squashed(rows.x).mean(0)
        shape = min(self.code, max(len(mean) // 2, 1)), len(mean)
        encoder = torch.from_numpy(draw.normal(0, len(mean) ** -0.5, shape)).to(mean)
        first = {"encoder": encoder, "code": -encoder @ mean}
        first |= {"decoder": torch.zeros_like(encoder.T), "bias": mean.logit(1e-6)}

        def loss(gate: Tensors, batch: Sample) -> Tensor:
            x = _squashed(batch.x)
            return functional.binary_cross_entropy_with_logits(_logits(gate, x), x) * len(mean)

        first = {name: value.contiguous() for name, value in first.items()}
        return fit(first, loss, rows.batches(_BATCH, self.steps, draw), self.lr)


def _gates(weights: Tensors) -> list[int]:
    """The positions of the tasks that have an autoencoder. A task that was missed has none."""
    names = [name for name in weights if name.startswith("gate") and name.endswith("/open")]
    return sorted(int(name.removeprefix("gate").removesuffix("/open")) for name in names)


def _answer(objective: Objective, outputs: Tensor, is_open: Tensor) -> Tensor:
    """An expert knows only its own labels. Its numbers stand for those of any task's head."""
    if objective.labels:
        return outputs + _CLOSED * (1 - is_open)
    head = objective.open_outputs(outputs.masked_fill(is_open == 0, -torch.inf))
    return head.repeat(1, outputs.shape[1] // head.shape[1])


def _squashed(x: Tensor) -> Tensor:
    return x.flatten(1).sigmoid()


def _logits(gate: Tensors, x: Tensor) -> Tensor:
    code = functional.linear(x, gate["encoder"], gate["code"]).relu()
    return functional.linear(code, gate["decoder"], gate["bias"])


def _errors(weights: Tensors, x: Tensor) -> Tensor:
    """By autoencoder and row, the squared error of the reconstruction."""
    x = _squashed(x)
    gates = [unnest(f"gate{p}", weights) for p in _gates(weights)]
    return torch.stack([(_logits(gate, x).sigmoid() - x).square().sum(1) for gate in gates])
