"""A party's memory of its rows: the side of the split and the task that each was given.

It holds a 64-bit hash of each row and none of its values, and it never leaves the party.
"""

import base64
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

KEY = "placements"
"""Where the placements of all clients stand beside an agreement, in what a source is `agreed`."""
NO_TASK = -1
ENTRY = np.dtype(
    [("key", "<u8"), ("period", "<i4"), ("task", "<i4"), ("side", "u1"), ("gone", "?")]
)
"""One row. Its period and its task are places in `Placements.names`. A row that is `gone` from the
file is remembered, so that it returns to its side if it was only missing from one export."""
Entries = NDArray[np.void]


class Placements(BaseModel):
    """One client's rows, in the order of their periods, their times and their file."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    names: list[str] = Field(default_factory=list)
    rows: Annotated[str, Field(repr=False)] = ""
    """The entries, in base 64."""
    offered: list[str] = Field(default_factory=list)
    """The tasks of every agreement under which rows were placed."""
    trained: list[str] = Field(default_factory=list)
    """The tasks that the client has trained on. They take no further rows."""
    homes: dict[str, str] = Field(default_factory=dict)
    """Under privacy, by period, the task that was given its rows. That is a later one than its own
    if the client has missed the period."""

    @property
    def paid_periods(self) -> dict[str, str]:
        """By period, the trained task that has had its rows. No row has a say in this."""
        homes = {period: task for period, task in self.homes.items() if task in self.trained}
        return {task: task for task in self.trained} | homes

    def is_in_trained_task(self, entries: Entries) -> NDArray[np.bool_]:
        """For each of these entries, whether the client has trained on its task."""
        trained = [at for at, name in enumerate(self.names) if name in self.trained]
        return np.isin(entries["task"], trained)

    @property
    def entries(self) -> Entries:
        """The rows as an array of `ENTRY`. It cannot be written to."""
        return np.frombuffer(base64.b64decode(self.rows), ENTRY)

    def with_entries(self, entries: Entries, names: list[str]) -> "Placements":
        """A copy that has these rows."""
        rows = base64.b64encode(entries.tobytes()).decode()
        return self.model_copy(update={"rows": rows, "names": names})

    def taken_back_to(self, tasks: Iterable[str]) -> "Placements":
        """A copy in which only these tasks can count as trained, as after a rollback."""
        return self.model_copy(update={"trained": sorted(set(self.trained).intersection(tasks))})

    def with_offered(self, tasks: Iterable[str]) -> "Placements":
        """A copy in which these tasks count as offered too."""
        return self.model_copy(update={"offered": sorted({*self.offered, *tasks})})

    def with_trained(self, tasks: Iterable[str]) -> "Placements":
        """A copy in which these tasks count as trained too."""
        return self.model_copy(update={"trained": sorted({*self.trained, *tasks})})


def beside(agreement: dict[str, Any], memory: Mapping[str, Placements] | None) -> dict[str, Any]:
    """What a source takes as `agreed`: the agreement, and the placements if there are any."""
    if memory is None:
        return agreement
    return agreement | {KEY: {client: found.model_dump() for client, found in memory.items()}}


def taken_from(
    agreed: dict[str, Any] | None,
) -> tuple[dict[str, Any] | None, dict[str, Placements] | None]:
    """The two parts that were put `beside` each other."""
    if agreed is None or KEY not in agreed:
        return agreed, None
    memory = {client: Placements.model_validate(found) for client, found in agreed[KEY].items()}
    return {key: value for key, value in agreed.items() if key != KEY}, memory
