"""The `secure_aggregation` section of a scenario."""

import math
from typing import Annotated, Self

from pydantic import (
    Field,
    model_validator,
)

from fedcl.core.errors import InputError
from fedcl.core.options import Options

MOST_CLIENTS = 100
"""The most clients in one sum. Each exchanges keys and shares with all of the others."""


class SecureAggregation(Options):
    """Clients mask their updates, so that the server learns only their sum."""

    min_clients: Annotated[int, Field(ge=3, le=MOST_CLIENTS // 2)] = 3
    """The fewest clients whose updates may make up a sum. Raise it to hide each among more."""
    threshold: Annotated[float, Field(gt=0.5, le=1)] = 0.67
    """The share of a sum's clients that must stay to its end. Lower it to survive more drop-outs.
    With `colluders`, it must be over half of a sum's clients and the colluders together."""
    colluders: Annotated[int, Field(ge=0, le=MOST_CLIENTS // 2)] = 0
    """How many clients may side with the server. Each sum then holds that many more than
    `min_clients`. Raise it if you do not trust every other site."""
    group_size: Annotated[int, Field(ge=3, le=MOST_CLIENTS)] = 30
    """A round with more clients than this has several sums, as far as `min_clients` allows. Raise
    it to hide each among more. A sum's work grows with the cube of its clients."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.smallest > MOST_CLIENTS // 2:
            raise InputError(
                f"together with min_clients it may be at most {MOST_CLIENTS // 2}", "colluders"
            )
        return self

    @property
    def smallest(self) -> int:
        """The fewest updates in a sum. The server knows its colluders', so they hide nothing."""
        return self.min_clients + self.colluders

    def groups(self, clients: list[int]) -> list[list[int]]:
        """The clients, divided evenly among their sums."""
        size = len(clients)
        count = max(1, min(math.ceil(size / self.group_size), size // self.smallest))
        return [clients[size * k // count : size * (k + 1) // count] for k in range(count)]

    def asked(self, clients: int) -> int:
        """How many of the clients that begin a sum must stay, by the options as they are given."""
        return max(self.smallest, math.ceil(self.threshold * clients - 1e-9))

    def safe(self, clients: int) -> int:
        """The fewest signatures that two different lists of survivors cannot both have.

        An honest site signs one list, and a colluder signs any. So among n sites with c colluders,
        two lists have at most n + c signatures together.
        """
        return (clients + self.colluders) // 2 + 1

    def needed(self, clients: int) -> int:
        """How many of the clients that begin a sum must answer each of its steps. The server
        chooses how many begin, so this is safe for any number."""
        return max(self.asked(clients), self.safe(clients))
