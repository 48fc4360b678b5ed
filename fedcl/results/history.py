"""One client's rows of `evaluations.csv`, turned into the matrix that the metrics read."""

from collections import defaultdict

from fedcl.results import metrics

METRICS = ("final", "forgetting", "backward_transfer", "forward_transfer")


class History:
    """Keeps the evaluations at task boundaries and the last one, however many rounds there are."""

    def __init__(self) -> None:
        self._boundaries: defaultdict[int, dict[int, float | None]] = defaultdict(dict)
        self._moment: tuple[int, int, int] | None = None
        self._last: dict[int, float | None] = {}
        self._names: dict[int, str] = {}
        self._begun = 0

    def add(
        self, number: int, stage: int, boundary: int, position: int, task: str, score: float | None
    ) -> None:
        if (number, stage, boundary) != self._moment:
            self._moment, self._last, self._begun = (number, stage, boundary), {}, stage
        if boundary:
            self._boundaries[stage][position] = score
        # At a boundary, a position past the stage is a look ahead at a task not yet begun.
        if position <= stage or not boundary:
            self._last[position] = score
            self._names[position] = task
            self._begun = max(self._begun, position)

    def last_scores(self) -> list[tuple[str, float | None]]:
        """(task, score) in the last evaluation, for each task begun."""
        return [(self._names[position], score) for position, score in sorted(self._last.items())]

    def measure(self, lower_is_better: bool) -> dict[str, float | None]:
        if not self._begun:
            return dict.fromkeys(METRICS)
        stages = [self._boundaries.get(stage, {}) for stage in range(self._begun)]
        positions = range(1, self._begun + 1)
        untrained, *matrix = ([row.get(p) for p in positions] for row in (*stages, self._last))
        values = (
            metrics.final(matrix),
            metrics.forgetting(matrix, lower_is_better=lower_is_better),
            metrics.backward_transfer(matrix, lower_is_better=lower_is_better),
            metrics.forward_transfer(matrix, untrained, lower_is_better=lower_is_better),
        )
        return dict(zip(METRICS, values, strict=True))
