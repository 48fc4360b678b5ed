"""An own strategy: momentum on the server.

v = beta v + (mean of the clients' weights - x),    x += v
"""

from collections.abc import Sequence

from pydantic import Field

from fedcl.extend import Server, Strategy, Update, average


class ServerMomentum(Strategy):
    """FedAvg, with each round's change carried on into the next."""

    beta: float = Field(default=0.5, ge=0, lt=1)
    """The share of the last change that is kept."""

    def merge(self, server: Server, updates: Sequence[Update]) -> Server:
        mean = average(server, updates, [update.examples for update in updates])
        last = server.state.get("velocity", {})
        velocity = {
            name: self.beta * last.get(name, 0) + mean[name] - x
            for name, x in server.parameters.items()
        }
        moved = {name: server.weights[name] + v for name, v in velocity.items()}
        # Buffers, such as BatchNorm's statistics, stay at their mean.
        return server.with_weights(mean | moved).remember(velocity=velocity)
