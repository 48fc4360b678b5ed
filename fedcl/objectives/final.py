"""What clients add to their scores in the last evaluation, and what the server makes of it.

There are two sorts of counts: those of the objective's tally, and its `statistics`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedcl.metrics.names import Metric, ScoredModel
from fedcl.metrics.totals import FinalFigures, FinalTotals
from fedcl.objectives.base import Objective
from fedcl.objectives.confusion import ConfusionCounts
from fedcl.objectives.errors import ErrorSums

_BYTES_OF_A_STATISTIC = 16


@dataclass(frozen=True)
class StatisticSums:
    """An objective's `statistics`, summed over some clients' rows, without the zeros."""

    model: ScoredModel
    shape: tuple[int, ...]
    places: tuple[int, ...]
    values: tuple[float, ...]

    @classmethod
    def of(cls, model: ScoredModel, statistics: Tensor) -> "StatisticSums":
        """These sums, as they travel. One that is not finite travels as the largest number."""
        flat = statistics.flatten().nan_to_num(1e300, 1e300, -1e300)
        places = flat.nonzero()[:, 0]
        values = tuple(flat[places].tolist())
        return cls(model, tuple(statistics.shape), tuple(places.tolist()), values)


FinalCounts = ConfusionCounts | ErrorSums | StatisticSums


def counted_sorts(objective: Objective) -> list[type]:
    """The classes of the counts that a client sends for each model. There may be none."""
    sorts: list[type] = [objective.tally.counts] if objective.tally else []
    return [*sorts, StatisticSums] if objective.has_statistics else sorts


def add_up(objective: Objective, parts: Sequence[FinalCounts], clients: int) -> FinalTotals:
    """The total of one model's counts, which come from this many clients with rows."""
    totals: FinalTotals = {"confusion": [], "baseline": None}
    if tally := objective.tally:
        tallied = [part for part in parts if isinstance(part, tally.counts)]
        totals = tally.add_up(tallied, clients, objective.catalog)
    if sums := [part for part in parts if isinstance(part, StatisticSums)]:
        statistics = _dense(sums)
        pooled = objective.figures_of(statistics)
        if objective.pools:
            pooled["pooled"] = objective.score_of(statistics)
        # The last bits depend on which clients were summed together.
        totals["pooled"] = {name: _rounded(value) for name, value in pooled.items()}
    return totals


def figures(objective: Objective, totals: FinalTotals) -> FinalFigures:
    """What the run folder shows of these totals."""
    tallied = objective.tally.figures(totals) if objective.tally else FinalFigures({})
    pooled: dict[Metric, float | None] = totals.get("pooled", {})
    return replace(tallied, metrics=tallied.metrics | pooled)


def check(objective: Objective, counts: FinalCounts, scores: Sequence[tuple[float, int]]) -> None:
    """Raise ValueError unless a site's counts fit the (score, rows) of each of its tasks."""
    if not isinstance(counts, StatisticSums):
        assert objective.tally is not None
        objective.tally.check(counts, scores, objective.catalog)
        return
    if counts.shape != statistics_shape(objective):
        raise ValueError("its statistics do not have the shape of this objective's")
    size = math.prod(counts.shape)
    if len(counts.places) != len(counts.values) or not all(0 <= at < size for at in counts.places):
        raise ValueError("its statistics do not fit their shape")
    least = -1e300 if ":" in objective.kind else 0
    if not all(least <= value <= 1e300 for value in counts.values):
        raise ValueError("its statistics are impossible")


def extra_bytes(objective: Objective) -> int:
    """The room that one model's counts may need in a reply."""
    tallied = objective.tally.extra_bytes(objective.catalog) if objective.tally else 0
    return tallied + _BYTES_OF_A_STATISTIC * math.prod(statistics_shape(objective))


def statistics_shape(objective: Objective) -> tuple[int, ...]:
    """The shape of the objective's statistics, as a blank row gives it."""
    statistics = objective.statistics(*objective.blank_rows(1))
    return (0,) if statistics is None else tuple(statistics.shape)


def _dense(parts: Sequence[StatisticSums]) -> Tensor:
    total = torch.zeros(parts[0].shape, dtype=torch.float64)
    places = torch.tensor([at for part in parts for at in part.places], dtype=torch.int64)
    values = total.new_tensor([value for part in parts for value in part.values])
    total.view(-1).index_add_(0, places, values)
    return total


def _rounded(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.12g}")
