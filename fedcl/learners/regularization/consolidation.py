"""Base classes for the learners that hold weights near their values after past tasks."""

from dataclasses import replace
from typing import ClassVar

from pydantic import NonNegativeFloat

from fedcl.core.tensors import Tensors
from fedcl.methods import Client, Layout, Learner, Penalty, Training


class Consolidation(Learner):
    """What the learners that hold weights near their past values have in common."""

    stores: ClassVar[str] = "an anchor and an importance for each weight"

    def review(self, layout: Layout, training: Training) -> list[str]:
        if layout.objective.class_mask([0]) is not None:
            return [
                f"'{self.kind}' is expected to collapse in the class setting: a penalty on weights "
                "cannot teach a model to tell apart classes that it never sees together."
            ]
        return []


class ImportancePenalty(Consolidation):
    """Adds strength x sum of importance (theta - anchor)^2. A subclass estimates the importance."""

    strength: NonNegativeFloat

    def consolidate(self, client: Client, importance: Tensors) -> Client:
        """Anchor the penalty at the current weights, and drop the rest of the learner's state."""
        anchor = {name: client.weights[name] for name in importance}
        return replace(client, state={"importance": importance, "anchor": anchor})

    def penalty(self, client: Client) -> Penalty:
        if "anchor" not in client.state:
            return Penalty()
        return Penalty.quadratic(self.strength, client.state["anchor"], client.state["importance"])
