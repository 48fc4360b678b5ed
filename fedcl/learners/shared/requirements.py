"""Checks that several methods make in `review`, before a run starts."""

from fedcl.core.errors import InputError
from fedcl.methods import Layout


def require_head(layout: Layout, refusal: str, key: str = "learner") -> None:
    """Raise `refusal` unless the model predicts targets with a last layer that has a plain
    weight."""
    layout.objective.require_targets(refusal, key)
    if layout.head is None:
        raise InputError(refusal, key)


def require_hidden_layers(kind: str, layout: Layout) -> None:
    """Refuse the learner `kind` unless the model is a classifier that trains hidden layers."""
    refusal = (
        f"'{kind}' acts on the hidden units below a head, and this model trains none. "
        "Use a model with hidden layers, or a learner such as 'ewc'."
    )
    require_head(layout, refusal)
    if not layout.kernels:
        raise InputError(refusal, "learner")


def require_class_setting(kind: str, layout: Layout) -> None:
    """Refuse the method `kind` unless the scenario is class-incremental."""
    layout.objective.require_classes(f"'{kind}' works on classes. Use 'replay'.", "data.target")
    if layout.catalog.setting != "class":
        refusal = f"'{kind}' is for the class setting. Use the learner 'replay'."
        raise InputError(refusal, "tasks.setting")


def refuse_tokens(kind: str, layout: Layout, key: str = "learner") -> None:
    """Refuse the method `kind`, which fits a model to the inputs' values, if those are tokens."""
    if layout.model.tokeniser:
        refusal = f"'{kind}' models the inputs as quantities, and tokens are none. Use 'replay'."
        raise InputError(refusal, key)
