"""Memory aware synapses (Aljundi et al. 2018).

lambda sum Omega (theta - theta_last)^2,   Omega += the mean over x of |d |f(x)|^2 / d theta|
"""

from pydantic import NonNegativeFloat, PositiveInt

from fedcl.learners.regularization.ewc import Consolidation
from fedcl.methods.method import Client
from fedcl.methods.penalty import Penalty
from fedcl.training.importance import sensitivity


class MAS(Consolidation):
    """Holds each weight near its past value, as firmly as past tasks' outputs respond to it."""

    strength: NonNegativeFloat = 0.1
    """lambda."""
    examples: PositiveInt | None = None
    """How many of the task's rows the importance is estimated on. By default all."""

    def end_task(self, client: Client) -> Client:
        if not client.practised:
            return client
        context, position = client.context, client.position
        rows = context.rows(client.id, [position], "train")
        rows = rows.sample(self.examples, client.generator("sensitivity"))
        closed = context.closed(client.id, range(position + 1))
        effective = client.effective()
        importance = sensitivity(context, client.weights, effective, rows, closed, client.forward)
        for name, old in client.state.get("importance", {}).items():
            importance[name] = importance[name] + old
        anchor = {name: client.weights[name] for name in importance}
        return client.remember(importance=importance, anchor=anchor)

    def penalty(self, client: Client) -> Penalty:
        if not client.state:
            return Penalty()
        return Penalty.quadratic(self.strength, client.state["anchor"], client.state["importance"])
