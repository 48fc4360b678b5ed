"""Memory aware synapses (Aljundi et al. 2018).

lambda sum Omega (theta - theta_last)^2,   Omega += the mean over x of |d |f(x)|^2 / d theta|
"""

from pydantic import NonNegativeFloat, PositiveInt

from fedcl.client.importance import sensitivity
from fedcl.client.learners.ewc import Consolidation
from fedcl.client.method import Client
from fedcl.client.penalty import Penalty


class MAS(Consolidation):
    """Holds each weight near its past value, as firmly as past tasks' outputs respond to it."""

    strength: NonNegativeFloat = 0.1
    """lambda."""
    examples: PositiveInt | None = None
    """How many of the task's rows the importance is estimated on. By default all."""

    def end_task(self, client: Client) -> Client:
        if not client.practised:
            return client
        site, position = client.site, client.position
        rows = site.rows(client.id, [position], "train")
        rows = rows.sample(self.examples, client.generator("sensitivity"))
        closed = site.closed(client.id, range(position + 1))
        effective = client.effective()
        importance = sensitivity(site, client.weights, effective, rows, closed, client.forward)
        for name, old in client.state.get("importance", {}).items():
            importance[name] = importance[name] + old
        anchor = {name: client.weights[name] for name in importance}
        return client.remember(importance=importance, anchor=anchor)

    def penalty(self, client: Client) -> Penalty:
        if not client.state:
            return Penalty()
        return Penalty.quadratic(self.strength, client.state["anchor"], client.state["importance"])
