"""Context-dependent gating (Masse et al. 2018).

h = g_t * relu(W x + b),   where g_t is 0 for a fixed random share of the units, and else 1
"""

from typing import Annotated, ClassVar

import torch
from pydantic import Field

from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors, nest
from fedcl.learners.shared.gates import GATE, Gating, units
from fedcl.learners.shared.requirements import require_hidden_layers
from fedcl.methods import Client, Layout, Method, Training


class XdG(Gating):
    """Each task uses a random few of the hidden units, so that tasks seldom share a weight."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)
    needs_task_labels: ClassVar[bool] = True

    fraction: Annotated[float, Field(ge=0, lt=1)] = 0.8
    """The share of each hidden layer's units that is off for a task. At least one stays on. Raise
    it for less overlap between tasks, if the layers are wide enough."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        require_hidden_layers(self.kind, layout)
        if layout.catalog.setting != "task":
            raise InputError(
                f"'{self.kind}' must be told a row's task to choose its gates. Use the setting "
                "'task', or a learner such as 'lwf'.",
                "tasks.setting",
            )
        return []

    def refuses(self, other: Method) -> str | None:
        if other.rehearses or other.generative:
            return "past tasks' rows would pass the current task's gates. Use one of them alone."
        return None

    def step_inputs(self, client: Client) -> Tensors:
        return self.task_weights(client, client.position)

    def effective(self, weights: Tensors, inputs: Tensors) -> Tensors:
        return inputs  # so that the gates reach `forward`, and are saved, without being trained

    def task_weights(self, client: Client, position: int) -> Tensors:
        # Drawn by the task and not by the client, so that averaging joins units of the same task.
        task = int(client.context.roster.orders[client.id][position])
        layout = client.layout
        gates = {}
        for kernel, width in units(layout).items():
            rank = generator(layout.seed, "gates", task, kernel).permutation(width)
            on = rank >= min(round(self.fraction * width), width - 1)
            gates[kernel] = torch.from_numpy(on).to(layout.device, layout.dtype)
        return nest(GATE, gates)
