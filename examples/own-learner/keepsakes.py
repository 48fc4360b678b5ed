"""An own learner: loss + strength x the loss on a few rows kept from each past task."""

from typing import ClassVar

import torch
from pydantic import NonNegativeFloat, PositiveInt

from fedcl.extend import Client, Learner, Step, Tensors


class Keepsakes(Learner):
    """Goes over a few old rows in every step."""

    rehearses: ClassVar[bool] = True

    rows: PositiveInt = 10
    """How many rows of each task are kept."""
    strength: NonNegativeFloat = 1.0
    """The weight of their loss."""

    def end_task(self, client: Client) -> Client:
        new = client.examples(self.rows)
        old = client.state.get("memory", {})
        kept = {"x": new.x, "y": new.y, "closed": new.closed}
        return client.remember(memory=kept | {n: torch.cat([old[n], kept[n]]) for n in old})

    def step_inputs(self, client: Client) -> Tensors:
        return client.state.get("memory", {})

    def loss(self, step: Step) -> torch.Tensor:
        if not step.inputs:  # the first task
            return step.loss
        x = step.inputs["x"]
        y = step.inputs["y"]
        outputs = step.run(x) + step.inputs["closed"]
        return step.loss + self.strength * step.net.losses(outputs, x, y).mean()
