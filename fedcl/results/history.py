"""One client's rows of `evaluations.csv`, turned into the matrix that the metrics read."""

from collections import defaultdict

from fedcl.metrics import continual as metrics

Reference = dict[int, tuple[float | None, float | None]]
"""By position, the scores of the untrained model and of the jointly trained one."""


class History:
    """Keeps the evaluations at task boundaries and the last one, however many rounds there are."""

    def __init__(self) -> None:
        self._boundaries: defaultdict[int, dict[int, float | None]] = defaultdict(dict)
        self._moment: tuple[int, int, int] | None = None
        self._last: dict[int, float | None] = {}
        self._tasks: dict[int, tuple[str, int]] = {}
        self._begun = 0

    @property
    def round(self) -> int:
        """The round of the client's last evaluation."""
        return self._moment[0] if self._moment else 0

    def add(
        self,
        number: int,
        stage: int,
        boundary: int,
        position: int,
        task: str,
        score: float | None,
        examples: int,
    ) -> None:
        if (number, stage, boundary) != self._moment:
            self._moment, self._last, self._begun = (number, stage, boundary), {}, stage
        if boundary:
            self._boundaries[stage][position] = score
        # At a boundary, a position past the stage is a look ahead at a task not yet begun.
        if position <= stage or not boundary:
            self._last[position] = score
            self._tasks[position] = task, examples
            self._begun = max(self._begun, position)

    def last_scores(self) -> list[tuple[str, int, float | None]]:
        """(task, examples, score) in the last evaluation, for each task begun."""
        return [(*self._tasks[position], score) for position, score in sorted(self._last.items())]

    def measure(self, lower: bool, reference: Reference | None) -> dict[str, float | None]:
        """The metrics that follow from scores. `lower` says that a lower score is better."""
        if not self._begun:
            return {}
        stages = [self._boundaries.get(stage, {}) for stage in range(self._begun)]
        positions = range(1, self._begun + 1)
        untrained, *matrix = ([row.get(p) for p in positions] for row in (*stages, self._last))
        values = {
            "final": metrics.final(matrix),
            "forgetting": metrics.forgetting(matrix, lower_is_better=lower),
            "backward_transfer": metrics.backward_transfer(matrix, lower_is_better=lower),
            "forward_transfer": metrics.forward_transfer(matrix, untrained, lower_is_better=lower),
        }
        # With only the last scores, these would be means of their last terms alone.
        whole = any(stages[1:]) or self._begun == 1
        if whole:
            values["omega_new"] = metrics.omega_new(matrix)
            values["average_incremental"] = metrics.average_incremental(matrix)
        if reference is None:
            return values
        random, joint = zip(*(reference.get(p, (None, None)) for p in positions), strict=True)
        ratio = metrics.forgetting_ratio(matrix, joint, random, lower_is_better=lower)
        if whole:
            values |= {
                "omega_base": metrics.omega_base(matrix, joint[0], lower_is_better=lower),
                "omega_all": metrics.omega_all(matrix, metrics.mean(joint), lower_is_better=lower),
                "intransigence": metrics.intransigence(matrix, joint, lower_is_better=lower),
            }
        return values | {"forgetting_ratio": ratio}
