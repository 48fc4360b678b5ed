"""Which model a site has in use, and the verdicts that led to it.

Each model lies whole in `models/<version>/`, with its scaling and labels. The last line of
`gate.jsonl` names the one in use, so adding a line replaces all of a model in one step.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from fedcl.core.disk import replace_bytes
from fedcl.core.errors import InputError, RunError
from fedcl.core.journal import Journal

MODELS = "models"
VERDICTS = "gate.jsonl"

Version = Annotated[str, Field(pattern=r"^v\d+-[0-9a-f]+$")]
Reason = Literal[
    "first",
    "no_worse",
    "untested",
    "experiment",
    "restored",
    "ordered",
    "worse",
    "declined",
    "forgot",
    "outvoted",
]


class Verdict(BaseModel):
    """What a site has done with a model that it was handed."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    time: str
    period: str
    """The name of the last task that the new model has learned."""
    version: Version
    """Of the new model."""
    in_use: Version
    """The version that answers after this verdict."""
    previous: Version | None
    """The version that answered before it."""
    best: Version
    """The best model that the site has used, which later ones must also match."""
    reason: Reason
    better: bool = False
    """Whether the new model is better than the previous one, beyond chance."""
    unlike: tuple[str, ...]
    """The new periods on whose rows the previous model is far worse than on its own periods."""
    score: str
    """The name of the objective's score."""
    rows: int
    """How many rows the models were scored on."""
    held_out: bool = True
    """False if those were training rows, because the site holds none out."""
    new_score: float | None
    previous_score: float | None
    sentence: str
    """The verdict for the site's log. It quotes the site's scores, so it stays at the site."""

    @property
    def compared(self) -> bool:
        """Whether the new model was tested against an earlier one."""
        return self.held_back or self.reason == "no_worse"

    @property
    def held_back(self) -> bool:
        """Whether the site has kept the model that it had."""
        return self.in_use != self.version


def read_verdicts(site: Path) -> list[Verdict]:
    """A site's verdicts, oldest first."""
    try:
        return [Verdict.model_validate_json(line) for line in Journal(site / VERDICTS).lines()]
    except ValidationError as error:
        raise InputError(f"{site / VERDICTS} is damaged: {error.errors()[0]['msg']}") from None


def record_verdict(site: Path, verdict: Verdict) -> None:
    """Add a verdict. From this moment its `in_use` answers."""
    line = verdict.model_dump_json()
    if verdict.reason == "ordered":  # Nothing may be left of the earlier models.
        try:
            replace_bytes(site / VERDICTS, f"{line}\n".encode(), 0o600)
        except OSError as error:
            raise RunError(f"cannot write {site / VERDICTS}: {error.strerror}") from error
    else:
        Journal(site / VERDICTS).append(line)


def folder_in_use(site: Path) -> Path:
    """The folder of the model that answers. Before any verdict that is the site's own."""
    verdicts = read_verdicts(site)
    return site / MODELS / verdicts[-1].in_use if verdicts else site
