"""Elastic weight consolidation (Kirkpatrick et al. 2017) and its online form (Schwarz et al. 2018).

EWC:     (lambda / 2) sum over past tasks t of F_t (theta - theta_t)^2
online:  (lambda / 2) gamma F (theta - theta_last)^2,   F <- F_t + gamma F
"""

import math
from typing import Annotated, ClassVar

from pydantic import Field, NonNegativeFloat, PositiveInt

from fedcl.learners.regularization.consolidation import Consolidation
from fedcl.methods import Client, Layout, Penalty
from fedcl.objectives.base import FisherLabels, Objective


def default_strength(objective: Objective, inputs: int | None = None) -> float:
    """EWC's strength where none is given. A density's loss is a sum over the `inputs`, and its
    Fisher grows with their number. Before the data is read, that number is not known."""
    if objective.predicts:
        return 100.0
    return 1.0 if inputs is None else 600 / inputs


class EWC(Consolidation):
    """Holds each weight near its past values, as firmly as past tasks depend on it."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    strength: NonNegativeFloat | None = None
    """The weight of the EWC penalty (lambda in the paper). Raise it to forget less; too much blocks
    new tasks. By default 100, or 600 over the number of inputs for a model of their density."""
    labels: FisherLabels = "predicted"
    """Whose likelihood the Fisher is of: the true label, the predicted one, one sampled from the
    model, or (`exact`) every label by its probability. `exact` is the true Fisher, and costs a pass
    for each class."""
    examples: PositiveInt | None = None
    """How many of the task's rows the Fisher is estimated on. By default all. Set it to save time
    on large tasks."""

    def strength_for(self, layout: Layout) -> float:
        """The strength that was given, or else the default for this model."""
        if self.strength is not None:
            return self.strength
        return default_strength(layout.objective, math.prod(layout.catalog.input_shape))

    def end_task(self, client: Client) -> Client:
        fisher = client.fisher(self.labels, self.examples)
        term = Penalty.quadratic(self.strength_for(client.layout) / 2, client.weights, fisher)
        # The terms of all tasks add up to one parabola, so the state does not grow with them.
        return client.remember(penalty=self.penalty(client) + term)

    def penalty(self, client: Client) -> Penalty:
        penalty: Penalty = client.state.get("penalty", Penalty())
        return penalty


class OnlineEWC(EWC):
    """EWC with one anchor, at the last task's end, and a Fisher that fades."""

    privacy_units: ClassVar[tuple[str, ...]] = ("client",)

    gamma: Annotated[float, Field(ge=0, le=1)] = 0.9
    """How much of the Fisher is kept from one task to the next. Lower it to let old tasks fade,
    which leaves room for new ones."""

    def end_task(self, client: Client) -> Client:
        fisher = client.fisher(self.labels, self.examples)
        for name, old in client.state.get("fisher", {}).items():
            fisher[name] = fisher[name] + self.gamma * old
        return client.remember(fisher=fisher, anchor={n: client.weights[n] for n in fisher})

    def penalty(self, client: Client) -> Penalty:
        if not client.state:
            return Penalty()
        strength = self.strength_for(client.layout) / 2 * self.gamma
        return Penalty.quadratic(strength, client.state["anchor"], client.state["fisher"])
