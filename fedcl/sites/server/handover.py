"""`sites.json`: what the server owes to the sites, and what they have made of its models.

It outlives checkpoints and rollbacks.
"""

import secrets
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from fedcl.core.errors import InputError
from fedcl.results import RunFolder
from fedcl.results.status import SITES
from fedcl.sites.server.setbacks import Setback


class Handover(BaseModel):
    """Which sites of a run lack its final models, and which models they have held back."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    run: str
    """The name by which the sites know this run."""
    untold: list[int]
    """The clients that have not confirmed that they saved the final models."""
    rolled_back: bool = False
    """Whether the sites hold the models of an extension that has been taken back."""
    judged_until: int | None = None
    """While the sites' verdicts are outstanding, the last round whose model they have judged."""
    setbacks: tuple[Setback, ...] = ()
    """The tries that were held back since the last model that passed."""
    returning_to: int | None = None
    """While such a try is being taken back, the round at which it began."""

    @classmethod
    def read(cls, run: Path) -> Self:
        """The folder's record, or that of a new run."""
        path = run / SITES
        if not path.exists():
            return cls(run=secrets.token_hex(8), untold=[])
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"{path} is damaged: {error}") from None
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}") from None

    def write(self, folder: RunFolder, **changes: Any) -> Self:
        """Replace the folder's record by this one with some `changes`, and return that."""
        changed = self.model_copy(update=changes)
        folder.write_json(SITES, changed.model_dump(mode="json"))
        return changed

    def awaits_verdicts(self, round: int) -> bool:
        """Whether the sites have yet to judge the model of a run that has ended at this round."""
        return self.judged_until is not None and round > self.judged_until
