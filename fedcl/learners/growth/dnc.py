"""Dynamic node creation (Ash 1989). With a_t the error at time t, and t0 the time of the last
addition, a unit is added when

    (a_{t-w} - a_t) / a_{t0} < slope    and    t - w >= t0,    unless a_t <= cutoff
"""

from typing import ClassVar

from pydantic import NonNegativeFloat, PositiveInt

from fedcl.core.randomness import generator
from fedcl.learners.growth.base import Widening
from fedcl.learners.growth.chain import random_units
from fedcl.methods import Client


class DNC(Widening):
    """Adds a unit to the last hidden layer whenever the loss has levelled off too high."""

    privacy_units: ClassVar[tuple[str, ...]] = ()
    stores: ClassVar[str] = "its losses since it last grew"

    window: PositiveInt = 2
    """Over how many of the client's own rounds the fall in loss is measured (w in the paper). Raise
    it to grow more slowly."""
    slope: NonNegativeFloat = 0.05
    """The loss has levelled off when it falls by less than this share over the window. Raise it to
    grow sooner."""
    cutoff: NonNegativeFloat = 0.05
    """The mean loss at which growth stops. Raise it for a smaller network."""
    examples: PositiveInt = 2048
    """How many of the task's rows the loss is measured on. Lower it to save time."""

    def start_round(self, client: Client) -> Client:
        chain = self.chain(client.layout)
        rows = client.examples(self.examples)
        if not len(rows):
            return client
        now = float(chain.losses(client.weights, rows).mean())
        layer = chain.hidden[-1]
        errors = [*(client.state["errors"] if client.practised else []), now]
        window_is_full = len(errors) > self.window
        plateau = window_is_full and errors[-1 - self.window] - now < self.slope * errors[0]
        if not plateau or now <= self.cutoff or not self.room(client, layer):
            return client.remember(errors=errors)
        weight = client.weights[f"{layer}.weight"]
        # Every client draws the same unit, so that averaging it makes sense.
        draw = generator(client.context.seed, "new unit", len(weight))
        grown = chain.widen(client.weights, layer, random_units(1, weight.shape[1], draw, weight))
        return self.record(client.with_weights(grown).remember(errors=[now]))
