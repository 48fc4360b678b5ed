"""What a site says of its file, and what all sites then keep to. Both travel as JSON."""

import re
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from fedcl.core.errors import InputError
from fedcl.data.own.closings import MOST_SPANS, WEEK
from fedcl.data.own.options import Period
from fedcl.data.record import TargetKind

MOST_CATEGORIES = 1000
DIGESTS = 1 << 48
"""Digests add up modulo this, which any reader of JSON holds exactly."""
ORDERING = 2
"""The `Agreement.ordering` of a new run."""
LEAST_ROWS = 10
"""A site discloses no statistic of fewer rows."""
Count = Annotated[int, Field(ge=0, lt=1 << 62)]
Size = Annotated[float, Field(ge=-1e100, le=1e100)]
Minute = Annotated[int, Field(ge=0, le=WEEK)]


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
    categories: dict[str, Annotated[tuple[str, ...], Field(max_length=MOST_CATEGORIES)]] = Field(
        default_factory=dict
    )
    """By column, the values in the training rows that the run does not know yet."""


NO_ROWS = Cell(train=0, test=0, labels=(), digest=0)


class Moments(_Terms):
    """Of one client's earliest training rows: by number column or channel, and then by target."""

    count: tuple[Count, ...]
    mean: tuple[Size, ...]
    squares: tuple[Annotated[float, Field(ge=0, le=1e250)], ...]
    """The sum of squared distances from the mean."""
    until: tuple[str, ...] = ()
    """The last period whose rows are behind each figure."""


class Part(Moments):
    """One client's rows, with the moments of each column's first period that has enough values."""

    cells: dict[str, Cell]
    """By period. Without a task column there is one, with an empty name."""
    varied: Moments | None = None
    """For the columns that were constant then, the moments up to the period in which they vary."""
    late_labels: tuple[str, ...] = ()
    """The labels of its rows that came too late for their own task."""

    @property
    def stages(self) -> list[Moments]:
        """Its moments, the earlier first."""
        return [self, self.varied] if self.varied else [self]


class _Inputs(_Terms):
    """The form of the inputs, which summaries and the agreement both describe."""

    shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(max_length=8)
    """Of one row of an array. Empty for a table."""
    full_scale: Annotated[int, Field(ge=1, le=255)]
    binary: bool
    features: tuple[str, ...]
    """A table's input columns."""
    categories: dict[str, Annotated[tuple[str, ...], Field(max_length=MOST_CATEGORIES)]]
    """Those that hold categories, with their agreed values. A summary's are in its cells."""
    period: Period | None
    files: dict[str, str]
    targets: tuple[str, ...] = ()
    """The columns to predict, unless that is a label or an array."""
    target_kind: TargetKind = "numbers"
    target_shape: tuple[Annotated[int, Field(ge=1)], ...] = Field(default=(), max_length=8)
    """Of one row's mask or other array to predict."""
    step: Annotated[float, Field(gt=0)] | None = None
    """In time series, the usual time between two rows."""
    closed: tuple[tuple[Minute, Minute], ...] = Field(default=(), max_length=MOST_SPANS)
    """In time series, the parts of the week in which a client has no rows, such as its nights."""
    time: tuple[str, ...] | None = None
    """The columns that say when a row was recorded, so that a further date is not taken for one."""

    @property
    def numeric(self) -> tuple[str, ...]:
        """The names of the input columns that hold numbers."""
        return tuple(name for name in self.features if name not in self.categories)

    @property
    def kind_of_targets(self) -> dict[str, Any]:
        """The fields that say what is predicted, which plain labels and numbers leave unset."""
        return self.model_dump(include={"target_kind", "target_shape"}, exclude_defaults=True)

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
        stages = [stage for part in self.parts.values() for stage in part.stages]
        if any(
            len(figures) != self.channels + len(self.targets)
            for stage in stages
            for figures in (stage.count, stage.mean, stage.squares, stage.until or stage.count)
        ):
            raise ValueError("its moments do not fit its columns")
        labels = (name for p in self.parts.values() for c in p.cells.values() for name in c.labels)
        if self.target_kind == "masks" and not all(re.fullmatch("[0-9]{1,8}", n) for n in labels):
            raise ValueError("the classes of its masks are not whole numbers")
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
    is a value and a folder `val` is a class. From 2 on the scenario and the files decide these.
    From 3 on the scaling, the inputs and the outputs of a task owe nothing to later tasks."""
    ordering: int = 1
    """How the rows' order is read. From 2 on, offsets from UTC count, weekends and nights are no
    gaps, rows in runs are split in order, and rows of one time may be parted for a usable split."""
    past: Count = 0
    """How many tasks were over when the latest ones opened."""
    began: Count = 0
    """Under privacy for groups, how many tasks the run began with, once it has gained more."""
    groups: Count = 0
    """In such a simulation without `data.public`, a client's usual groups in one of those tasks."""
    added_inputs: tuple[tuple[str, str, Count], ...] = ()
    """The column, the value and the first task of each category that the first task lacked. Their
    inputs come after all others."""
    scaled_from: dict[str, Count | None] = Field(default_factory=dict)
    """For each number column that was empty or constant in the first task, the task in which it
    began to vary, if it has. It is no input before that."""
    set_aside: dict[str, dict[str, Count]] = Field(default_factory=dict)
    """By client and period, the digest of rows that are not used for as long as they have it."""
    rounds: tuple[Annotated[int, Field(ge=1, lt=1 << 31)], ...] = ()
    """The rounds of the tasks before `schedule.rounds_per_task` was last changed."""
    rows: dict[str, dict[str, Count]] = Field(default_factory=dict)
    """By client and period, the rows that are not test rows. Periods that wait are left out."""
    digests: dict[str, dict[str, Count]] = Field(default_factory=dict)
    """By client and task, a number by which a change to the rows is noticed. 0 if there is none."""
    changes: tuple[str, ...] = ()
    """A sentence for each change that came with a period: to rows, labels, categories or rates."""

    @property
    def has_tasks(self) -> bool:
        """Whether a column cuts the rows into tasks, so that further ones may come."""
        return [task.name for task in self.tasks] != [""]

    @property
    def row_labels(self) -> tuple[str, ...]:
        """The labels that a whole row can have. Those of masks are the pixels' classes."""
        return () if self.target_kind == "masks" else self.labels

    @property
    def unscaled(self) -> list[str]:
        """The number columns that have not varied yet."""
        return [name for name, task in self.scaled_from.items() if task is None]

    def record(self) -> dict[str, Any]:
        """The agreement as JSON. One that a run has stored is written as it was."""
        return self.model_dump(mode="json", exclude_unset=True)
