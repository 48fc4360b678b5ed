"""The scenario's `privacy` section."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Options

Unit = Literal["example", "client"]
Clipped = Literal["example", "client"]
"""What a mechanism clips: each row's gradient, or each client's whole update. The calibration, the
refusals and the methods' `privacy_units` follow from this alone."""


class Guarantee(NamedTuple):
    """What one value of `privacy.unit` stands for."""

    clips: Clipped
    protects: str
    trusts: str
    uploads: str
    """What a site sends, as `join --preview` says it."""


GUARANTEES: dict[str, Guarantee] = {
    "example": Guarantee(
        clips="example",
        protects="each training row",
        trusts="no one but a row's own site",
        uploads="its uploads, which are clipped and noised here",
    ),
    "client": Guarantee(
        clips="client",
        protects="all of each client's data",
        trusts="the server",
        uploads="its clipped uploads, to whose sum the server adds the noise",
    ),
}


class Privacy(Options):
    """Differential privacy, with one budget for all of a run's tasks."""

    unit: Unit
    """What is protected. `example` hides each training row, also from the server, and suits a few
    large sites. `client` hides all of a client's data from everyone but the server, and needs
    hundreds of clients in each round."""
    epsilon: Annotated[float, Field(ge=0.02, le=1000)] | None = None
    """The budget. Unless `noise_multiplier` is given, the run gets the least noise that keeps it
    within this. Lower is more private; values from 1 to 10 are usual."""
    delta: Annotated[float, Field(ge=1e-15, lt=1)] = 1e-5
    """The probability with which the bound `epsilon` may fail. Keep it well below one over the
    number of protected rows or clients."""
    clip: PositiveFloat = 1.0
    """The largest norm of one row's gradient, or of one client's update. The noise grows with it,
    so lower it until most gradients or updates are clipped, and then tune `training.lr`."""
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e6)] | None = None
    """The noise's standard deviation, as a multiple of `clip`. Give it in place of `epsilon` to
    repeat a published setting, or beside `epsilon` to leave some of the budget for an extension."""

    @property
    def guarantee(self) -> Guarantee:
        """What the `unit` stands for."""
        return GUARANTEES[self.unit]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise InputError("give a budget, such as 3, or else a noise_multiplier", "epsilon")
        return self
