"""The objective: the one place that knows what a model's targets and outputs mean."""

import math
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal, Self

import numpy as np
import torch
from pydantic import PrivateAttr
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.data import Catalog
from fedcl.data.record import TargetKind, TargetsRecord
from fedcl.metrics.names import NEED_OBJECTIVE, Metric, is_score
from fedcl.objectives.outputs import checked_outputs, head_masks
from fedcl.objectives.tally import Predicted, Tally

Probe = Literal["cluster", "probe"]
FisherLabels = Literal["true", "predicted", "sampled", "exact"]
Table = tuple[list[str], Iterator[Sequence[Any]]]
"""A header, and the cells of each row."""

_TRIAL_ROWS = 3
_DESCRIPTIONS: dict[TargetKind | None, str] = {
    None: "one label for each row, or none",
    "numbers": "numbers to predict (data.target)",
    "labels": "several labels for each row (a list under data.label)",
    "survival": "events and durations (data.event and data.duration)",
    "masks": "a mask for each image (data.label)",
    "tensor": "an array to predict for each row (data.target)",
}


class Objective(Component):
    """What a model learns: the outputs that it has, each row's loss, and the score.

    A subclass must write `losses`. The defaults suit numbers under `data.target`, with one output
    for each, and take the mean loss for the score.
    """

    score: ClassVar[str] = "mean_loss"
    """The score's name. Less is better if it ends in `_loss` or `_error`, and more if it ends in
    `_score`."""
    takes: ClassVar[tuple[TargetKind, ...]] = ("numbers", "labels", "survival", "tensor")
    """The kinds of targets that it can learn. Empty for one label for each row, or nothing."""
    has_head: ClassVar[bool] = True
    """Whether a last layer makes the outputs, and the targets decide its size."""
    has_task_heads: ClassVar[bool] = False
    """Whether it can give each task outputs of its own, as the `task` setting does."""
    predicts: ClassVar[bool] = True
    """Whether a model gives an answer for each row. A model of the inputs' density does not."""
    probe: ClassVar[Probe | None] = None
    """How labels are read off the outputs, where that takes the place of `scores`."""

    _catalog: Catalog = PrivateAttr()

    # The data.

    def output_names(self, targets: Sequence[str]) -> Sequence[str]:
        """The name of each output of a model that learns the targets of these names."""
        return targets

    def for_data(self, catalog: Catalog) -> Self:
        """The objective as a run on this data uses it."""
        bound = self.model_copy()
        bound._catalog = catalog
        return bound

    @property
    def catalog(self) -> Catalog:
        """The shapes and names of the run's data."""
        return self._catalog

    @property
    def record(self) -> TargetsRecord:
        """The targets' names, and the constants that standardise them."""
        return self._catalog.record["targets"]

    @property
    def targets(self) -> tuple[str, ...]:
        """The names of the values that a trained model gives, unless they are `labels`."""
        return tuple(self.output_names(self.record["names"])) if self.catalog.targets else ()

    @property
    def labels(self) -> tuple[str, ...]:
        """The label that each output stands for. Empty if outputs stand for no labels."""
        return ()

    @property
    def output_shape(self) -> tuple[int, ...]:
        """The shape of one row's outputs. Past its first axis it is that of an array to predict."""
        return (self.catalog.outputs, *self.record.get("shape", ())[1:])

    @property
    def target_bytes(self) -> int:
        """The size of one row's target, for counting what a client stores."""
        return 4 * math.prod(self.record.get("shape", [len(self.record["names"])]))

    def blank_rows(self, rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Outputs, inputs and targets of zeros, in the shapes and types that `losses` is given."""
        catalog = self.catalog
        outputs = torch.zeros(rows, *self.output_shape)
        x = torch.zeros(rows, *catalog.input_shape)
        if catalog.targets is None:
            return outputs, x, torch.zeros(rows, dtype=torch.int64)
        shape = self.record.get("shape", [len(self.record["names"])])
        dtype = torch.int64 if self.record.get("whole") else torch.float32
        return outputs, x, torch.zeros(rows, *shape, dtype=dtype)

    def check_data(self, model: str) -> None:
        """Raise InputError if the model of this name cannot learn the run's data in this way."""
        kind = self.catalog.target_kind
        if kind is None and not self.takes:
            return
        if kind not in self.takes:
            wanted = " or ".join(_DESCRIPTIONS[each] for each in self.takes or [None])
            cause = f"'{self.kind}' needs {wanted}, and this data has {_DESCRIPTIONS[kind]}"
            cure = " For a loss of your own on labels, subclass Classification."
            raise InputError(f"{cause}.{cure if kind is None else ''}", "objective")
        if self.catalog.setting == "task" and not self.has_task_heads:
            raise InputError(
                f"'{self.kind}' cannot give each task outputs of its own. Use 'domain'.",
                "tasks.setting",
            )

    # The loss.

    @abstractmethod
    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's loss, of the shape (rows,). It must not depend on the other rows."""

    def row_weights(self, x: Tensor, y: Tensor) -> Tensor | None:
        """How much each row counts in a batch's mean loss, if not all count the same."""
        return None

    def blind_loss(self, targets: np.ndarray) -> float:
        """The mean loss on rows with these `targets` of a model that ignores its inputs.

        A client whose loss lies far above it has diverged. By default none is ever said to.
        """
        return math.inf

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        """Losses for each row, whose squared gradients add up to the Fisher information.

        `labels` says where targets come from, and `noise` has a uniform draw for each row. The
        default always takes the true targets.
        """
        yield self.losses(outputs, x, y)

    # The score.

    def scores(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Each row's score. The score of some rows is the `mean_score` of their mean."""
        return self.losses(outputs, x, y)

    def scores_of_variants(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        """Each row's score, given the outputs of each of the model's variants."""
        return self.scores(outputs[0], x, y)

    def mean_score(self, mean: float) -> float:
        """The score of some rows, given the mean of their `scores`."""
        return mean

    def statistics(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor | None:
        """Sums over these rows, in a shape that is always the same. They are added up over all
        clients' rows, and so must not let a row be told."""
        return None

    def score_of(self, statistics: Tensor) -> float | None:
        """For a score that is no mean over rows, the score of the rows with these `statistics`.
        None if it has no value on them."""
        raise NotImplementedError

    def figures_of(self, statistics: Tensor) -> dict[Metric, float | None]:
        """The `metrics` that follow from the `statistics` of all clients' rows."""
        return {}

    @property
    def pools(self) -> bool:
        """Whether the score comes from `statistics`, and is no mean over rows."""
        return type(self).score_of is not Objective.score_of

    @property
    def has_statistics(self) -> bool:
        """Whether clients send `statistics` in the last evaluation."""
        return type(self).statistics is not Objective.statistics

    @property
    def row_score(self) -> str:
        """The name of what `scores` gives, for code that compares two models row by row."""
        return "mean_loss" if self.pools else self.score

    def score_of_rows(self, outputs: Tensor, x: Tensor, y: Tensor) -> float | None:
        """The score of these rows alone."""
        if self.pools and (statistics := self.statistics(outputs, x, y)) is not None:
            return self.score_of(statistics.double().cpu())
        return self.mean_score(float(self.scores(outputs, x, y).double().mean()))

    def check_score(self) -> None:
        """Raise InputError unless the score can be worked out, and its direction is known."""
        if not is_score(self.score):
            raise InputError(
                f"the name of the score '{self.score}' must end in _loss or _error if less is "
                "better, or in _score if more is",
                "objective",
            )
        if self.pools and not self.has_statistics:
            raise InputError("it has `score_of`, and so needs `statistics` too", "objective")

    def check_shapes(self) -> None:
        """Raise InputError unless `losses` and `scores` give one value for each of some rows."""
        rows = self.blank_rows(_TRIAL_ROWS)
        for name in ("losses", "scores"):
            try:
                shape = tuple(getattr(self, name)(*rows).shape)
            except Exception as error:  # The user's own code may raise anything.
                cause = f"`{name}` raised {type(error).__name__}: {error}"
                raise InputError(cause, "objective") from error
            if shape != (_TRIAL_ROWS,):
                cause = f"`{name}` gives the shape {shape} for {_TRIAL_ROWS} rows"
                raise InputError(f"{cause}. Return one value for each row.", "objective")

    # Figures beyond the score.

    @property
    def tally(self) -> Tally[Any, Any] | None:
        """What the last evaluation makes of each row's `answers`, for figures beyond the score."""
        return None

    @property
    def metrics(self) -> tuple[Metric, ...]:
        """Those that it defines among the metrics of `fedcl.metrics.names.NEED_OBJECTIVE`."""
        return ()

    def why_undefined(self, metric: Metric) -> str | None:
        """Why this objective has no such metric. None if it has."""
        if metric == "pooled_incremental" and self.pools:
            return "it is defined only where the score is a mean over rows"
        return None if metric in self.metrics else NEED_OBJECTIVE.get(metric)

    def answers(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """For the `tally`, of the shape (rows, values): each row's target, then its prediction."""
        return torch.stack([y, self.predictions(outputs)], 1)

    def first_target(self, answers: Predicted) -> np.ndarray:
        """For the first of `targets`, the actual values above the predicted, in the user's unit."""
        raise NotImplementedError

    # A trained model's answers.

    def predictions(self, outputs: Tensor) -> Tensor:
        """Each row's prediction of its target."""
        return outputs

    def unstandardised(self, values: Tensor) -> Tensor:
        """Targets, or predictions of them, in the user's units. The last axis is by target."""
        values = values.double()
        mean, std = (values.new_tensor(self.record[name]) for name in ("mean", "std"))
        return values * std + mean

    def in_user_units(self, outputs: Tensor) -> Tensor:
        """What a trained model returns to its user for these masked outputs.

        Outputs are taken to predict standardised numbers where there is one for each, or only one
        number to predict.
        """
        fits = len(self.record["names"]) in (1, len(self.targets))
        if self.catalog.target_kind == "numbers" and fits:
            return self.unstandardised(self.predictions(outputs))
        return self.predictions(outputs)

    def predicted_values(self, returned: Tensor, x: Tensor) -> Tensor:
        """From what `in_user_units` has returned, a value for each of `labels` or `targets`."""
        return returned

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        """What a trained model's `predict` gives for each row of `predicted_values`."""
        return values.squeeze(1).tolist() if values.ndim == 2 else list(values.numpy())

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        """What `fedcl predict` writes for blocks of `predicted_values` that have these names."""
        if probabilities:
            raise InputError("--probabilities needs labels, and this model predicts numbers")
        header = names if len(names) > 1 else ["prediction"]
        rows = ([float(f"{value:.8g}") for value in row] for block in blocks for row in block)
        return header, rows

    @property
    def predicts_arrays(self) -> bool:
        """Whether a row's `predicted_values` are an array, which no line of a table can hold."""
        return len(self.output_shape) > 1

    # Distillation.

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        """Each row's KL(teacher || student) over the outputs `among`, which are the last axis.

        By default each output is the mean of a Gaussian with variance 1.
        """
        gaps = student.masked_fill(~among, 0) - teacher.masked_fill(~among, 0)
        return (gaps / temperature).square().sum(-1) / 2

    def divergence_over_all(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        """As `divergence`, but the student's other outputs compete with those `among`."""
        return self.divergence(student, teacher, among, temperature)

    def distillation_losses(
        self,
        student: Tensor,
        teacher: Tensor,
        x: Tensor,
        heads: Tensor,
        temperature: float,
        *,
        over_all: bool = False,
    ) -> Tensor:
        """Each row's mean divergence over its pixels, if it has any, and over the `heads`.

        `heads` has a mask of the outputs for each.
        """
        divergence = self.divergence_over_all if over_all else self.divergence
        shape = len(student), *student.shape[2:], *heads.shape
        student = student.movedim(1, -1).unsqueeze(-2).expand(shape)
        teacher = teacher.movedim(1, -1).unsqueeze(-2).expand(shape)
        return divergence(student, teacher, heads, temperature).flatten(1).mean(1)

    def imitation_loss(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float | None
    ) -> Tensor:
        """The mean loss on rows whose targets are a teacher's outputs `among`.

        Without a `temperature`, a classifier takes the teacher's best answers for its outputs.
        """
        return self.divergence(student, teacher, among, 1).mean()

    # What methods and models may rely on.

    def require_classes(self, refusal: str, key: str = "") -> None:
        """For code that works on classes alone: raise `refusal` unless outputs are their logits."""
        raise InputError(refusal, key)

    def require_targets(self, refusal: str, key: str = "") -> None:
        """For code that needs a line of outputs for each row, which predict its label or its
        targets: raise InputError if there is none."""
        if not self.predicts:
            raise InputError(refusal, key)
        if len(self.output_shape) > 1:
            raise InputError(
                f"this method needs one line of outputs for each row, and under '{self.kind}' the "
                "model gives an array. Use the learner 'ewc', 'replay' or 'lwf'.",
                key,
            )

    def task_masks(self) -> Tensor | None:
        """The logit mask of each task's rows, of the shape (tasks, outputs), if tasks have heads.

        A mask is added to the outputs. It is 0 for allowed outputs and -inf for the others.
        """
        return head_masks(self.catalog) if self.has_task_heads else None

    def class_mask(self, tasks: Iterable[int]) -> Tensor | None:
        """The logit mask of a model that has met only these tasks, if it closes any output."""
        return None

    def open_mask(self) -> Tensor:
        """The logit mask of one row that closes nothing."""
        return torch.zeros(max(1, len(self.labels)), *[1] * (len(self.output_shape) - 1))

    def open_outputs(self, outputs: Tensor) -> Tensor:
        """The outputs of each row's own task, given those of all tasks under their logit mask."""
        width = len(self.catalog.tasks[0].outputs)
        if self.catalog.setting != "task" or outputs.shape[-1] == width:
            return outputs
        heads: Tensor = outputs.masked_fill(outputs.isneginf(), 0).unflatten(-1, (-1, width))
        return heads.sum(-2)

    def checked(self, outputs: Tensor, rows: int, training: bool) -> Tensor:
        """What a user's model returned for so many rows. Raises InputError if it is no use."""
        if isinstance(outputs, Tensor) and outputs.ndim < 2 and self.output_shape == (1,):
            outputs = outputs.reshape(-1, 1)  # One number for each row, as squeeze() leaves it.
        return checked_outputs(outputs, (rows, *self.output_shape), training, "numbers")

    def check_range(self, outputs: Tensor, training: bool) -> None:
        """Raise InputError if outputs at mild and at extreme weights show a wrong last layer."""
        return
