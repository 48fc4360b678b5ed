"""A node's targets where they are not classes: which kind they are, and whether they are sound."""

import torch
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.data.record import TargetKind
from fedcl.objectives.base import Objective

_TYPICAL_DURATIONS = 0.05, 20


def kind_of(objective: Objective, targets: Tensor) -> TargetKind:
    """The kind of these targets, for an objective that takes no classes."""
    if len(objective.takes) == 1:
        return objective.takes[0]
    return "numbers" if targets.ndim == 2 and targets.is_floating_point() else "tensor"


def check_targets(kind: TargetKind, targets: Tensor, inputs: Tensor, outputs: int) -> None:
    """Raise InputError, naming the first item whose target is none of this kind.

    Items are counted through each task's training set, and then its test set.
    """
    _check_shape(kind, targets, inputs)
    _refuse(~targets.isfinite(), "is NaN or infinite")
    if kind == "labels":
        _refuse((targets != 0) & (targets != 1), "has a label that is neither 0 nor 1")
    if kind == "masks":
        _refuse(targets >= outputs, f"has a class past the model's {outputs}. -1 is ignored")
    if kind == "survival":
        event, duration = targets.double().T
        _refuse((event != 0) & (event != 1), "has an event that is neither 0 nor 1")
        _refuse(duration < 0, "has a negative duration")
        if not _TYPICAL_DURATIONS[0] <= duration.mean() <= _TYPICAL_DURATIONS[1]:
            raise InputError(
                "durations must be near 1. Divide them by a typical one, the same on all nodes.",
                "tasks",
            )


def _check_shape(kind: TargetKind, targets: Tensor, inputs: Tensor) -> None:
    shape = tuple(targets.shape[1:])
    if kind == "masks" and (shape != inputs.shape[2:] or targets.is_floating_point()):
        wanted = f"whole numbers of the shape {tuple(inputs.shape[2:])}"
    elif kind == "survival" and shape != (2,):
        wanted = "an event and a duration, in one tensor"
    elif kind in ("numbers", "labels") and len(shape) != 1:
        wanted = "a vector"
    else:
        return
    raise InputError(f"a target must be {wanted}, and is {targets.dtype} of {shape}", "tasks")


def _refuse(wrong: Tensor, cause: str) -> None:
    if len(items := torch.nonzero(wrong.reshape(len(wrong), -1).any(1))):
        raise InputError(f"the target of item {int(items[0])} {cause}", "tasks")
