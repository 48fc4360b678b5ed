"""The objectives that there are, and which one a run has."""

from collections.abc import Sequence

from fedcl.core.errors import InputError
from fedcl.core.registry import Registry
from fedcl.data.record import TargetKind
from fedcl.objectives.base import Objective
from fedcl.objectives.classification import Classification
from fedcl.objectives.multi_label import MultiLabel
from fedcl.objectives.regression import Regression
from fedcl.objectives.segmentation import Segmentation
from fedcl.objectives.survival import Survival

OBJECTIVES: Registry[Objective] = Registry(
    "objectives",
    Objective,  # type: ignore[type-abstract]
    {
        "classification": Classification,
        "regression": Regression,
        "multi-label": MultiLabel,
        "segmentation": Segmentation,
        "survival": Survival,
    },
)
_BY_TARGETS: dict[TargetKind, str] = {
    "numbers": "regression",
    "labels": "multi-label",
    "masks": "segmentation",
    "survival": "survival",
}


def choose(
    given: Objective | None, usual: Objective, targets: TargetKind | None, model: str
) -> Objective:
    """The objective of the model of this name, whose own is `usual`, on this kind of targets."""
    if not usual.has_head and targets:
        raise InputError(f"'{model}' predicts no target. Use 'mlp'.", "model")
    if not usual.has_head and given:
        raise InputError(f"'{model}' has an objective of its own. Leave this out.", "objective")
    if given or targets is None:
        return given or usual
    if targets not in _BY_TARGETS:
        raise InputError(
            "each row's target is an array, and no built-in loss is right for all arrays. Name a "
            "class of your own. Or put masks under data.label, or save numbers as floats.",
            "objective",
        )
    return OBJECTIVES.build(_BY_TARGETS[targets])


def output_names(given: Objective | None, kind: TargetKind, names: Sequence[str]) -> Sequence[str]:
    """The outputs that a run needs for targets of this kind and these names."""
    return choose(given, Classification(), kind, "").output_names(names)
