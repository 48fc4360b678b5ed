"""What a site says of its file, and what all sites then keep to. Both travel as JSON."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedcl.core.errors import InputError
from fedcl.data.own.options import Period

MOST_CATEGORIES = 1000
LEAST_ROWS = 10
"""A site discloses no statistic of fewer rows."""
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Size = Annotated[float, Field(ge=-1e100, le=1e100)]


class _Terms(BaseModel):
    """A strictly validated record, since it may come from another machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def read(cls, given: Any, what: str) -> Self:
        """Validates JSON. An error calls it `what`, and names the first field that is wrong."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))[:80]
            raise InputError(f"{what} is not usable: {where}: {first['msg']}", "data") from None


class Cell(_Terms):
    """One client's rows in one task."""

    train: Count
    test: Count
    labels: tuple[str, ...]
    digest: Count


NO_ROWS = Cell(train=0, test=0, labels=(), digest=0)


class Part(_Terms):
    """One client's rows. The moments are of its training rows: by number column or channel, and
    then by target."""

    cells: dict[str, Cell]
    """By task. Without a task column there is one, with an empty name."""
    count: tuple[Count, ...]
    mean: tuple[Size, ...]
    squares: tuple[Annotated[float, Field(ge=0, le=1e250)], ...]
    """The sum of squared distances from the mean."""


class _Inputs(_Terms):
    """The form of the inputs, which summaries and the agreement both describe."""

    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(max_length=8)
    """Of one row of an array. Empty for a table."""
    full_scale: Annotated[int, Field(ge=1, le=255)]
    binary: bool
    features: tuple[str, ...]
    """A table's input columns."""
    categories: dict[str, Annotated[tuple[str, ...], Field(max_length=MOST_CATEGORIES)]]
    """For those that hold categories, the values in the training rows."""
    period: Period | None
    files: dict[str, str]
    targets: tuple[str, ...] = ()
    step: Annotated[float, Field(gt=0)] | None = None
    """In time series, the usual time between two rows."""

    @property
    def numeric(self) -> tuple[str, ...]:
        """The names of the input columns that hold numbers."""
        return tuple(name for name in self.features if name not in self.categories)

    @property
    def channels(self) -> int:
        """How many means and spreads there are: one for each channel or number column."""
        return self.shape[0] if self.shape else len(self.numeric)


class Summary(_Inputs):
    """What one site tells the server about its rows."""

    parts: dict[str, Part] = Field(min_length=1)
    """By client. Without a client column there is one, with an empty name."""
    left_out: tuple[str, ...] = ()
    """The columns that would flatter the score here. No site then uses them."""

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        parts = self.parts.values()
        if any(
            len(m) != self.channels + len(self.targets)
            for p in parts
            for m in (p.count, p.mean, p.squares)
        ):
            raise ValueError("its moments do not fit its columns")
        if not self.categories.keys() <= set(self.features):
            raise ValueError("it has categories for a column that it lacks")
        return self


class AgreedTask(_Terms):
    """A task as all sites know it."""

    name: str
    labels: tuple[int, ...]
    known: Count
    """How many labels there were when the task was added."""
    digest: Count
    """Of its rows, by which an extension knows that they are as they were."""


class Agreement(_Inputs):
    """The columns, labels, clients, tasks and scaling that all sites use."""

    labels: tuple[str, ...]
    clients: tuple[int | str, ...]
    tasks: tuple[AgreedTask, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """By number column or channel, in stored units."""
    target_mean: tuple[float, ...] = ()
    target_std: tuple[float, ...] = ()
    defaults: int
    """How the files are read. Under 1 the rows are split at random, the first row is a header, -999
    is a value and a folder `val` is a class. Under 2 the scenario and the files decide these."""
    rows: dict[str, dict[str, Count]] = Field(default_factory=dict)
    """By client and task, the rows that are not test rows."""
    digests: dict[str, dict[str, Count]] = Field(default_factory=dict)
    """By client and task, a number by which a change to the rows is noticed. 0 if there is none."""
    changes: tuple[str, ...] = ()
    """A sentence for each change to earlier rows that an extension has accepted."""

    def record(self) -> dict[str, Any]:
        """The agreement as JSON. One that a run has stored is written as it was."""
        return self.model_dump(mode="json", exclude_unset=True)
