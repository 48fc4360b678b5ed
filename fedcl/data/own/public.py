"""The keys of `data.public`: what is known of a user's data without looking at a row."""

from datetime import date
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, model_validator

from fedcl.core.errors import InputError
from fedcl.core.options import Options
from fedcl.data.naming import column_key, tidy


def _as_cell(value: Any) -> Any:
    """YAML reads values such as 3 and true as a number and a truth value."""
    if isinstance(value, bool):
        return str(value).lower()
    return tidy(str(value)) if isinstance(value, str | int | float | date) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(names)) < len(names):
        raise InputError(f"'{max(names, key=names.count)}' is listed twice")
    return names


Name = Annotated[str, BeforeValidator(_as_cell, json_schema_input_type=str | float | bool)]
Names = Annotated[tuple[Name, ...], Field(max_length=1000), AfterValidator(_distinct)]


class Calendar(Options):
    """Periods without an end. The server's clock opens each, and no count of rows."""

    first: Name
    """The first period, or a day in it, such as `2026-01`."""
    grace_days: Annotated[int, Field(ge=0, le=3660)] = 7
    """How many days after its end a period opens. Give the sites time to export it. Rows that come
    later still are trained with the next period. Under privacy that needs `data.public.id`."""


class Public(Options):
    """Facts that anyone may know. They replace all that fedcl would learn from the rows."""

    rows: PositiveInt
    """Roughly how many training rows a client has in one task. Every client is treated as if it had
    so many, so give a typical number, and not one that any site has counted."""
    groups: PositiveInt | None = None
    """Under `privacy.unit: group`, likewise how many groups those rows belong to."""
    labels: Names = ()
    """Every label that can occur. A row with another is left out, and a pixel is ignored."""
    masks: bool = False
    """Whether `data.label` names masks. `labels` then lists their values, with 0 first."""
    tasks: Names = ()
    """The values of the `task` column, or its periods such as `2026-01`, in order. Rows of other
    tasks wait until an extension adds those."""
    calendar: Calendar | None = None
    """In place of `tasks`, every `data.period` from a first one on. A run then goes on with no edit
    of its scenario."""
    id: Name | None = None
    """The column that names each row, and that no export changes. Name it so that a private site
    learns late rows, and knows a corrected row whatever has changed. It stays at the site."""
    ranges: dict[Name, tuple[float, float]] = Field(default_factory=dict)
    """For each number column and target, a low and a high value between which most values lie. They
    set the scaling. Only a value that lies a million such widths outside counts as missing."""
    categories: dict[Name, Names] = Field(default_factory=dict)
    """For each column of categories, its values. Any other counts as missing."""
    shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """For images in place of a table: their channels, height and width."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name, (low, high) in self.ranges.items():
            if low >= high:
                raise InputError("the low value must come first", f"ranges.{name}")
        for name, values in self.categories.items():
            if not values or column_key(name) in map(column_key, self.ranges):
                raise InputError("give it either some values or a range", f"categories.{name}")
        numbered = self.labels[:1] == ("0",) and all(map(str.isdecimal, self.labels))
        if self.masks and not numbered:
            raise InputError("list the masks' values as whole numbers, with 0 first", "labels")
        return self
