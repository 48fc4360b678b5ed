"""DER++ (Buzzega et al. 2020): replay of both the labels and the outputs that rows once had.

loss = loss(new batch) + alpha MSE(outputs, stored outputs; one batch from the memory)
                       + beta loss(another batch from the memory)
"""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from fedcl.core.tensors import Tensors
from fedcl.learners.shared.distillation import effective_weights, teacher_conflict
from fedcl.learners.shared.memory import COUNT, Memory, recall, rows_at, streamed
from fedcl.methods import Client, Layout, Learner, Method, Step, Training


class DERPP(Learner):
    """Keeps rows with the outputs that the model gave them, and holds the model to both."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    stores: ClassVar[str] = "a fixed number of examples, with the model's outputs for them"
    rehearses: ClassVar[bool] = True

    size: NonNegativeInt = 500
    """How many rows a client keeps in all. More forget less, and take more memory."""
    alpha: NonNegativeFloat = 0.3
    """The weight of the error in the stored outputs. Raise it to forget less."""
    beta: NonNegativeFloat = 0.5
    """The weight of the loss on the stored labels. At 0 this is plain DER."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        layout.objective.require_targets(
            "'derpp' needs labels or targets. Use 'replay'.", "learner"
        )
        return []

    def refuses(self, other: Method) -> str | None:
        return teacher_conflict(other)

    def step_inputs(self, client: Client) -> Tensors:
        if not (inputs := Memory.kept(client).inputs(client, self.size)):
            return {}
        stored = _stored_outputs(client)
        return inputs | {"outputs": pad(stored, (0, 0, 0, len(inputs["memory/y"]) - len(stored)))}

    def loss(self, step: Step) -> Tensor:
        if not step.inputs:
            return step.loss
        rows = recall(step)
        replayed = step.run_later(rows.x)
        chosen = step.random.integers(step.inputs[COUNT], len(rows))
        outputs = step.run(step.augment(rows_at(step.inputs["memory/x"], chosen)))
        error = mse_loss(outputs, step.inputs["outputs"][chosen])
        labelled = step.net.losses(replayed() + rows.closed, rows.x, rows.y).mean()
        return step.loss + self.alpha * error + self.beta * labelled

    @torch.no_grad()
    def end_round(self, client: Client, inputs: Tensors) -> Client:
        outputs = _stored_outputs(client)
        client, stayed = streamed(client, self.size)
        new = Memory.kept(client).x[len(stayed) :]
        weights = effective_weights(client)
        answers = [client.net()(weights, part) for part in new.split(512) if len(part)]
        return client.remember(outputs=torch.cat([outputs[stayed], *answers]))


def _stored_outputs(client: Client) -> Tensor:
    """They are 0 for the classes that an extension of the run has added."""
    layout = client.layout
    stored = client.state.get(
        "outputs", torch.zeros(0, 0, dtype=layout.dtype, device=layout.device)
    )
    return pad(stored, (0, layout.catalog.outputs - stored.shape[1]))
