"""Who can be asked to train, and who answers."""

from typing import Annotated, Any

import numpy as np
from pydantic import Field, PositiveInt, field_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Options
from fedcl.data import Indices
from fedcl.schedule.availability import AVAILABILITIES, Availability
from fedcl.schedule.sampling import SAMPLERS, Sampler

NEVER = np.iinfo(np.int64).max


class Participation(Options):
    sampling: Annotated[Sampler, SAMPLERS] = Field(default="uniform", validate_default=True)
    """Who is asked to train."""
    availability: Annotated[Availability, AVAILABILITIES] = Field(
        default="always", validate_default=True
    )
    """When clients are online. A number is a probability."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The chance that a client that was sent a round's work drops out while it trains."""
    join: tuple[PositiveInt, ...] | None = None
    """For each client, the first round in which it is there."""
    leave: tuple[PositiveInt | None, ...] | None = None
    """For each client, the last round in which it is there; null if it stays."""

    @field_validator("availability", mode="before")
    @classmethod
    def _probability(cls, given: Any) -> Any:
        return {"kind": "probability", "p": given} if isinstance(given, int | float) else given

    def stays(self, clients: int) -> tuple[Indices, Indices]:
        """Each client's first and last round."""
        for key, rounds in (("join", self.join), ("leave", self.leave)):
            if rounds is not None and len(rounds) != clients:
                raise InputError(
                    f"lists {len(rounds)} rounds for {clients} clients", f"clients.{key}"
                )
        first = np.array(self.join or [1] * clients)
        last = np.array([round or NEVER for round in self.leave or [None] * clients])
        if (last < first).any():
            raise InputError(
                f"client {np.argmax(last < first)} leaves before it joins", "clients.leave"
            )
        return first, last
