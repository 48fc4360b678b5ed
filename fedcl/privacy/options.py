"""The scenario's `privacy` section."""

from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import LocalPath, Options

Unit = Literal["example", "group", "client"]
Clipped = Literal["example", "client"]
"""What a mechanism clips: the gradients of rows, alone or group by group, or each client's whole
update. The refusals and the methods' `privacy_units` follow from this."""
Accountant = Literal["prv", "rdp"]
Epsilon = Annotated[float, Field(ge=0.02, le=1000)]
Delta = Annotated[float, Field(ge=1e-15, lt=1)]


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
    "group": Guarantee(
        clips="example",
        protects="all rows that a group has at one site",
        trusts="no one but a group's own site",
        uploads="its uploads, which are clipped and noised here",
    ),
    "client": Guarantee(
        clips="client",
        protects="all of each client's data",
        trusts="the server",
        uploads="its clipped uploads, to whose sum the server adds the noise",
    ),
}


class Lifetime(Options):
    """A site's own cap on what each group spends in all runs together."""

    epsilon: Epsilon
    """The cap. A group that would pass it sits out."""
    delta: Delta = 1e-5
    """The probability with which the cap may fail."""
    ledger: LocalPath
    """The file that records what each group has spent. Name the same in every run at this site,
    keep it outside their state folders, and back it up."""


class Privacy(Options):
    """Differential privacy, with one budget for all of a run's tasks."""

    unit: Unit
    """What is protected. `example` hides each training row, also from the server, and suits a few
    large sites. `group` hides all rows of a `data.group`, such as a patient, and is the default
    where that is named. `client` hides all of a client's data from everyone but the server, and
    needs hundreds of clients in each round."""
    epsilon: Epsilon | None = None
    """The budget. Unless `noise_multiplier` is given, the run gets the least noise that keeps it
    within this. Lower is more private; values from 1 to 10 are usual."""
    delta: Delta = 1e-5
    """The probability with which the bound `epsilon` may fail. Keep it well below one over the
    number of protected rows, groups or clients."""
    clip: PositiveFloat = 1.0
    """The largest norm of one row's or group's gradient, or of one client's update. The noise grows
    with it, so lower it until most of those are clipped, and then tune `training.lr`."""
    noise_multiplier: Annotated[float, Field(ge=0.1, le=1e6)] | None = None
    """The noise's standard deviation, as a multiple of `clip`. Give it in place of `epsilon` to
    repeat a published setting, or beside `epsilon` to leave some of the budget for an extension."""
    noise: Literal["local", "distributed"] = "local"
    """Whether each site adds all of the noise, or only its share of a secure sum's. Shares are more
    accurate, and need trust in the server and in `secure_aggregation.min_clients` sites."""
    score_share: Annotated[float, Field(ge=0, le=0.5)] = 0.05
    """The share of `epsilon` that real sites spend on noisy scores of the final model. With 0 they
    send none. It is a share of the squared signal-to-noise ratio, which adds up over releases."""
    tasks_per_group: PositiveInt | None = None
    """In how many tasks a group's budget lets it be trained. It then sits out. The noise grows with
    the root of this. By default it is the number of tasks that the run begins with."""
    rows_per_group: PositiveInt = 16
    """The most rows of one group in a step. Raise it for a steadier mean, and slower steps."""
    lifetime: Lifetime | None = None
    """A real site's own cap for each group over all of its runs. Sites may differ in it, and
    neither the server nor a simulation reads it."""
    accountant: Accountant = "prv"
    """How noise is turned into epsilon. `prv` takes the tighter of two bounds, and `rdp` always
    that of Rényi differential privacy, as runs of earlier releases do."""

    @property
    def guarantee(self) -> Guarantee:
        """What the `unit` stands for."""
        return GUARANTEES[self.unit]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.epsilon is None and self.noise_multiplier is None:
            raise InputError("give a budget, such as 3, or else a noise_multiplier", "epsilon")
        for key in ("tasks_per_group", "lifetime"):
            if self.unit != "group" and getattr(self, key):
                raise InputError("it is only for the unit 'group'", key)
        if self.unit == "client" and self.noise == "distributed":
            raise InputError("under the unit 'client' the server adds the noise", "noise")
        return self
