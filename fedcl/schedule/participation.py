"""Who can be asked to train, and who answers."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Options, as_written
from fedcl.data import Indices
from fedcl.schedule.availability import AVAILABILITIES, Availability
from fedcl.schedule.sampling import SAMPLERS, Sampler

NEVER = np.iinfo(np.int64).max


class Participation(Options):
    """The keys of `clients` that decide which clients take part in a round."""

    sampling: Annotated[Sampler, SAMPLERS] = as_written("uniform")
    """How each round's clients are chosen, and how many. By default all take part. Sample a few to
    simulate a large federation."""
    availability: Annotated[Availability, AVAILABILITIES] = as_written("always")
    """When clients are online, and so can be sampled. A bare number is the probability of being
    online. Set it to simulate devices that come and go."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a client drops out while it trains, so that its update is lost. Raise it to
    test a method against unreliable clients."""
    join: tuple[PositiveInt, ...] | None = None
    """For each client, the first round in which it takes part. Set it to have clients arrive
    late."""
    leave: tuple[PositiveInt | None, ...] | None = None
    """For each client, the last round in which it takes part, or null if it stays. Set it to have
    clients leave early."""

    @field_validator("availability", mode="before")
    @classmethod
    def _probability(cls, given: Any) -> Any:
        return {"kind": "probability", "p": given} if isinstance(given, int | float) else given

    def stays(self, clients: int) -> tuple[Indices, Indices]:
        """Each client's first and last round."""
        for key, rounds in (("clients.join", self.join), ("clients.leave", self.leave)):
            if rounds is not None and len(rounds) != clients:
                raise InputError(f"lists {len(rounds)} rounds for {clients} clients", key)
        first = np.array(self.join or [1] * clients)
        last = np.array([round or NEVER for round in self.leave or [None] * clients])
        if (last < first).any():
            client = np.argmax(last < first)
            raise InputError(f"client {client} leaves before it joins", "clients.leave")
        return first, last
