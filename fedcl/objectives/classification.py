"""Classification: one logit for each class, trained by cross-entropy and scored by accuracy."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.objectives.base import FisherLabels, Objective, Table
from fedcl.objectives.confusion import CONFUSION_METRICS, ConfusionTally


def cross_entropies(outputs: Tensor, y: Tensor) -> Tensor:
    """Each row's cross-entropy. Under `vmap`, torch's own runs in Python and imports sympy."""
    if torch._C._are_functorch_transforms_active():
        return -outputs.log_softmax(1).gather(1, y[:, None])[:, 0]
    return functional.cross_entropy(outputs, y, reduction="none")


class Classification(Objective):
    """A row's target is the number of the output that stands for its label."""

    score = "accuracy"
    has_head = True
    target_bytes = 8
    tally = ConfusionTally()
    metrics = (*CONFUSION_METRICS, "trace_overlap")

    def check_data(self, catalog: Catalog, model: str) -> None:
        if catalog.outputs == 0:
            raise InputError(
                f"this data has no labels for '{model}' to learn. Use 'made' or 'vae'.", "model"
            )

    def losses(self, outputs: Tensor, x: Tensor, y: Tensor) -> Tensor:
        return cross_entropies(outputs, y)

    def scores(self, outputs: list[Tensor], x: Tensor, y: Tensor) -> Tensor:
        return self.predictions(outputs[0]) == y

    def blind_loss(self, targets: np.ndarray, catalog: Catalog) -> float:
        return math.log(catalog.outputs)

    def predictions(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(1)

    def divergence(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        return divergence(student, teacher, among, temperature)

    def divergence_over_all(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float
    ) -> Tensor:
        within = self.divergence(student, teacher, among, temperature)
        # With a target of 0 for the other classes, the KL grows by -log P(a class among these).
        soft = student / temperature
        return within + soft.logsumexp(-1) - soft.masked_fill(~among, -torch.inf).logsumexp(-1)

    def imitation_loss(
        self, student: Tensor, teacher: Tensor, among: Tensor, temperature: float | None
    ) -> Tensor:
        t = 1 if temperature is None else temperature
        log_q = _log_softmax_among(student / t, among)
        if temperature is None:
            return -log_q.gather(-1, teacher.argmax(-1, keepdim=True)).mean()
        return -(t**2) * ((teacher / t).softmax(-1) * log_q).sum(-1).mean()

    def predicted_values(self, returned: Tensor) -> Tensor:
        return returned.softmax(1)

    def predicted_answers(self, values: Tensor, labels: Sequence[str]) -> list[Any]:
        return [labels[at] for at in values.nan_to_num().argmax(1).tolist()]

    def prediction_table(
        self, blocks: Iterable[np.ndarray], names: list[str], probabilities: bool
    ) -> Table:
        header = ["prediction", "probability"]
        if probabilities:
            header += [f"probability of {label}" for label in names]

        def cells(best: int, row: np.ndarray) -> list[str]:
            shown = [row[best], *row] if probabilities else [row[best]]
            return [names[best], *(f"{p:.6f}" for p in shown)]

        return header, (
            cells(best, row)
            for block in blocks
            for best, row in zip(block.argmax(1).tolist(), block, strict=True)
        )

    def labels(self, catalog: Catalog) -> tuple[str, ...]:
        return catalog.output_names

    def require_classes(self, refusal: str, key: str = "") -> None:
        return None

    def task_masks(self, catalog: Catalog) -> Tensor | None:
        return head_masks(catalog)

    def class_mask(self, catalog: Catalog, tasks: Iterable[int]) -> Tensor | None:
        # Tasks that share their outputs still know nothing of a label that a later one brings.
        gains_labels = catalog.setting == "domain" and "first" in catalog.record.get("model", ())
        if catalog.setting != "class" and not gains_labels:
            return None
        mask = _mask(catalog, tasks)
        return mask if mask.any() else None

    def checked(self, outputs: object, rows: int, catalog: Catalog, training: bool) -> Tensor:
        return checked_outputs(outputs, rows, catalog, training, "logits")

    def check_range(self, outputs: Tensor, training: bool) -> None:
        outputs = outputs[outputs.isfinite().all(1)]
        if outputs.shape[1] < 2 or not len(outputs) or outputs.min() < 0 or outputs.max() > 1:
            return
        softmax = torch.allclose(outputs.sum(1), outputs.new_ones(()), atol=1e-3)
        if softmax or outputs.max() - outputs.min() > 0.9:
            raise InputError(
                f"in {_mode(training)} mode the model gives probabilities, not logits. Remove its "
                f"last {'softmax' if softmax else 'sigmoid'}: the loss applies a softmax itself.",
                "model",
            )

    def fisher_losses(
        self, outputs: Tensor, x: Tensor, y: Tensor, labels: FisherLabels, noise: Tensor
    ) -> Iterator[Tensor]:
        if labels == "true":
            yield self.losses(outputs, x, y)
            return
        p = outputs.detach().softmax(1)
        if labels == "predicted":
            yield self.losses(outputs, x, p.argmax(1))
        elif labels == "sampled":
            below = p.cumsum(1)
            yield self.losses(outputs, x, (below > noise[:, None] * below[:, -1:]).int().argmax(1))
        else:
            for label in p.any(0).nonzero().flatten().tolist():
                # Where this class is closed for a row, any open one stands in, with a weight of 0.
                target = torch.where(p[:, label] > 0, label, p.argmax(1))
                yield self.losses(outputs, x, target) * p[:, label].sqrt()


def divergence(student: Tensor, teacher: Tensor, among: Tensor, temperature: float) -> Tensor:
    """Each row's KL(teacher || student), of softened logits over those `among`, with no T^2."""
    log_p = _log_softmax_among(teacher / temperature, among)
    log_q = _log_softmax_among(student / temperature, among)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


def _log_softmax_among(logits: Tensor, among: Tensor) -> Tensor:
    """Log probabilities over the outputs `among`, with 0 for the others."""
    return logits.masked_fill(~among, -torch.inf).log_softmax(-1).masked_fill(~among, 0)


def checked_outputs(
    outputs: object, rows: int, catalog: Catalog, training: bool, what: str
) -> Tensor:
    """A user's model must return a float for each row and output. `what` names these."""
    width = catalog.outputs
    if isinstance(outputs, Tensor) and rows == 1 and outputs.shape == (width,):
        outputs = outputs[None]  # A bare squeeze() also drops the axis of a single row.
    if not isinstance(outputs, Tensor):
        given = "None" if outputs is None else f"a {type(outputs).__name__}"
    elif outputs.shape != (rows, width):
        given = str(tuple(outputs.shape))
    elif not outputs.is_floating_point():
        given = f"numbers of the type {outputs.dtype}"
    else:
        return outputs
    raise InputError(
        f"in {_mode(training)} mode the model must give {what} of the shape "
        f"{(rows, width)}, not {given}",
        "model",
    )


def head_masks(catalog: Catalog) -> Tensor | None:
    """In the `task` setting, the mask of each task that closes the other tasks' outputs."""
    # A Flower app's only task so far may use just some of the outputs.
    uses_all = len(catalog.tasks) == 1 and len(catalog.tasks[0].outputs) == catalog.outputs
    if catalog.setting != "task" or uses_all:
        return None
    return torch.stack([_mask(catalog, [task]) for task in range(len(catalog.tasks))])


def _mask(catalog: Catalog, tasks: Iterable[int]) -> Tensor:
    mask = torch.full((catalog.outputs,), -torch.inf)
    mask[[output for task in tasks for output in catalog.tasks[task].outputs]] = 0
    return mask


def _mode(training: bool) -> str:
    return "training" if training else "evaluation"
