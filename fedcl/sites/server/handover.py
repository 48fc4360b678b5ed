"""`sites.json`: what the server still owes to the sites. It outlives checkpoints and rollbacks."""

import json
import secrets
from dataclasses import asdict, dataclass
from typing import Self

from fedcl.core.errors import InputError
from fedcl.results import RunFolder
from fedcl.results.status import SITES


@dataclass(frozen=True, kw_only=True)
class Handover:
    """Which sites of a run lack its final models."""

    run: str
    """The name by which the sites know this run."""
    untold: list[int]
    """The clients that have not confirmed that they saved the final models."""
    rolled_back: bool = False
    """Whether the sites hold the models of an extension that has been taken back."""

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """The folder's record, or that of a new run."""
        path = folder.path / SITES
        if not path.exists():
            return cls(run=secrets.token_hex(8), untold=[])
        try:
            sites = json.loads(path.read_bytes())
            return cls(
                untold=[int(client) for client in sites["untold"]],
                run=str(sites["run"]),
                rolled_back=bool(sites.get("rolled_back")),
            )
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"{path} is damaged: {error}") from None

    def write(self, folder: RunFolder) -> None:
        """Replace the folder's record."""
        folder.write_json(SITES, asdict(self))
