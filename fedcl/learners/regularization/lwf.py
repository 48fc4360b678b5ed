"""Learning without forgetting (Li and Hoiem 2016), weighted as by van de Ven and Tolias 2019.

    (1 / t) loss + (1 - 1 / t) T^2 KL(teacher || model)

The teacher is the model that task t began with. The KL is of the past tasks' outputs for the
current batch, softened by T.
"""

from typing import ClassVar, Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.learners.shared import distillation
from fedcl.learners.shared.distillation import snapshot, teacher_outputs
from fedcl.methods import Client, Layout, Learner, Method, Step, Training


class LwF(Learner):
    """Keeps the past tasks' outputs for the current rows as they were when the task began."""

    privacy_units: ClassVar[tuple[str, ...]] = ("example", "client")
    stores: ClassVar[str] = "the model that the task began with"

    strength: NonNegativeFloat = 1.0
    """How much each past task counts, where the current one counts 1. Raise it to forget less."""
    temperature: PositiveFloat = 2.0
    """The temperature of the distillation. Higher values give more weight to the unlikely
    classes."""
    among: Literal["old", "seen"] = "old"
    """In the `class` setting, the classes in the model's softmax: the old ones, or all seen so far,
    with a target of 0 for the new ones. `seen` also holds the new classes down, so it forgets less
    and learns them more slowly."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        if not layout.objective.predicts:
            refusal = f"'{self.kind}' distils predictions. Use 'ewc' or 'si' for this model."
            raise InputError(refusal, "learner")
        return []

    def refuses(self, other: Method) -> str | None:
        return distillation.teacher_conflict(other)

    def start_task(self, client: Client) -> Client:
        return client.remember(teacher=snapshot(client)) if client.position else client

    def step_inputs(self, client: Client) -> Tensors:
        if not client.position or not self.strength:
            return {}
        past = range(client.position)
        layout = client.layout
        heads = [[p] for p in past] if layout.catalog.setting == "task" else [list(past)]
        share = 1 - 1 / (1 + self.strength * len(past))
        teacher: Tensors = client.state["teacher"]
        return teacher | {
            "heads": torch.stack([client.outputs(head) for head in heads]),
            "share": torch.tensor(share, dtype=layout.dtype, device=layout.device),
        }

    def loss(self, step: Step) -> Tensor:
        if not step.inputs:
            return step.loss
        layout = step.net.layout
        heads = step.inputs["heads"]
        outputs = step.outputs
        if layout.catalog.setting == "task":
            # The step's outputs have the old heads masked out, so run the model again.
            outputs = step.run(step.x, distillation.weights_for_extra_pass(step))
        teacher = teacher_outputs(step, step.x)
        over_all = self.among == "seen" and layout.catalog.setting == "class"
        old = layout.objective.distillation_losses(
            outputs, teacher, step.x, heads, self.temperature, over_all=over_all
        )
        return step.loss.lerp(self.temperature**2 * step.mean(old), step.inputs["share"])
