"""What the last evaluation counts beyond the score, such as a confusion matrix."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar

import numpy as np

from fedcl.data import Catalog, Indices
from fedcl.metrics.names import ScoredModel
from fedcl.metrics.totals import FinalFigures, FinalTotals

Predicted = np.ndarray
"""By rows in its second axis: each row's job, and then the objective's `answers`. For a classifier
these are the label, and the predicted label or -1 for none."""

Counts = TypeVar("Counts")
Totals = TypeVar("Totals", bound=FinalTotals)


class Tally(ABC, Generic[Counts, Totals]):
    """Turns the rows' answers into figures. The methods are in the order in which they are used.

    `Counts` is a dataclass that travels from clients to the server, and names its `model`.
    `Totals` is what the server makes of all clients' counts, and keeps in its checkpoints.
    """

    counts: type[Counts]

    @abstractmethod
    def count(
        self,
        model: ScoredModel,
        answers: Predicted,
        owners: Indices,
        catalog: Catalog,
        task_known: bool = False,
    ) -> Counts:
        """The counts of one model. `owners` has each job's client, or -1 to leave it out.

        `task_known` says that a client's own model is told the task of each row, so that its
        baseline may give another answer in each task.
        """

    def extra_bytes(self, catalog: Catalog) -> int:
        """The room that one model's counts may need in a reply, if they can be large."""
        return 0

    @abstractmethod
    def check(self, counts: Counts, scores: Sequence[tuple[float, int]], catalog: Catalog) -> None:
        """Raise ValueError unless a site's counts fit the (score, rows) of each of its tasks."""

    @abstractmethod
    def add_up(self, parts: Sequence[Counts], clients: int, catalog: Catalog) -> Totals:
        """The total of one model's counts, which come from this many clients with rows."""

    @abstractmethod
    def figures(self, totals: Totals) -> FinalFigures:
        """What the run folder shows of these totals."""
