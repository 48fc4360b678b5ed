"""A model's outputs: checks of what a user's model returns, and masks that close some."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data import Catalog


def checked_outputs(outputs: object, shape: tuple[int, ...], training: bool, what: str) -> Tensor:
    """A user's model must return floats of this shape, whose first axis is by row.

    `what` names them.
    """
    if isinstance(outputs, Tensor) and shape[0] == 1 and outputs.shape == shape[1:]:
        outputs = outputs[None]  # A bare squeeze() also drops the axis of a single row.
    if not isinstance(outputs, Tensor):
        given = "None" if outputs is None else f"a {type(outputs).__name__}"
    elif outputs.shape != shape:
        given = str(tuple(outputs.shape))
    elif not outputs.is_floating_point():
        given = f"numbers of the type {outputs.dtype}"
    else:
        return outputs
    raise InputError(
        f"in {_mode(training)} mode the model must give {what} of the shape {shape}, not {given}",
        "model",
    )


def check_logits(outputs: Tensor, training: bool, applied: str = "softmax") -> None:
    """Raise InputError if outputs, by row and label, are probabilities. The loss has `applied`."""
    outputs = outputs[outputs.isfinite().all(1)]
    if not len(outputs) or outputs.min() < 0 or outputs.max() > 1:
        return
    softmax = torch.allclose(outputs.sum(1), outputs.new_ones(()), atol=1e-3)
    if softmax or outputs.max() - outputs.min() > 0.9:
        raise InputError(
            f"in {_mode(training)} mode the model gives probabilities, not logits. Remove its "
            f"last {'softmax' if softmax else 'sigmoid'}: the loss applies a {applied} itself.",
            "model",
        )


def head_masks(catalog: Catalog) -> Tensor | None:
    """In the `task` setting, the mask of each task that closes the other tasks' outputs."""
    # A Flower app's only task so far may use just some of the outputs.
    uses_all = len(catalog.tasks) == 1 and len(catalog.tasks[0].outputs) == catalog.outputs
    if catalog.setting != "task" or uses_all:
        return None
    return torch.stack([_mask(catalog, [task]) for task in range(len(catalog.tasks))])


def unmet_mask(catalog: Catalog, tasks: Iterable[int]) -> Tensor | None:
    """The mask that closes the classes which these tasks do not have, if any are to be closed."""
    # Tasks that share their outputs still know nothing of a label that a later one brings.
    gains_labels = catalog.setting == "domain" and "first" in catalog.record.get("model", ())
    if catalog.setting != "class" and not gains_labels:
        return None
    mask = _mask(catalog, tasks)
    return mask if mask.any() else None


def _mask(catalog: Catalog, tasks: Iterable[int]) -> Tensor:
    mask = torch.full((catalog.outputs,), -torch.inf)
    mask[[output for task in tasks for output in catalog.tasks[task].outputs]] = 0
    return mask


def _mode(training: bool) -> str:
    return "training" if training else "evaluation"
