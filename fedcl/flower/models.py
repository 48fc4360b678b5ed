"""The model of a Flower app: a user's own function, or one of fedcl's built-in networks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from pydantic import ValidationError
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.randomness import address
from fedcl.core.seeding import seeded
from fedcl.models import MODELS, Model
from fedcl.models.own import OwnModel
from fedcl.scenario.errors import explain

MakeModel = Callable[[], nn.Module]


class Recipe(NamedTuple):
    """How fedcl builds an app's model, and how many classes that has."""

    model: Model
    outputs: int


def build_model(
    model: str | Mapping[str, Any], input_shape: Sequence[int], outputs: int = 0, seed: int = 0
) -> nn.Module:
    """Build one of fedcl's own networks, such as `made`, for use in a Flower app.

    `model` is what a scenario's `model` would be. The weights are those with which a simulation of
    this `seed` starts. `client_app` recognises the network, and trains it by its own objective.
    """
    given = model if isinstance(model, str) else dict(model)
    try:
        recipe, shape = MODELS.build(given), tuple(input_shape)
    except ValidationError as error:
        raise explain(error, given if isinstance(given, dict) else {}) from None
    with seeded(address(seed, "initial weights")):
        module = recipe.create(shape, outputs)
    module.load_state_dict(recipe.constants(shape, seed, None), strict=False)
    vars(module)["fedcl_recipe"] = Recipe(recipe, outputs)
    return module


def make(function: MakeModel) -> nn.Module:
    """Call a user's function for a new network, and leave torch's random numbers as they were."""
    try:
        with seeded(0):
            module = function()
    except Exception as error:  # The user's own code may raise anything.
        raise InputError(f"its function raised {type(error).__name__}: {error}", "model") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"its function gave {type(module).__name__}, not nn.Module", "model")
    return module


def model_of(function: MakeModel, module: nn.Module) -> Model:
    """The scenario's `model` for a function, of which `module` is one result."""
    if isinstance(recipe := vars(module).get("fedcl_recipe"), Recipe):
        return recipe.model
    members = {"factory": lambda input_shape, outputs: function(), "__module__": __name__}
    own: Model = type("AppModel", (OwnModel,), members)(kind="model")
    return own


def count_outputs(module: nn.Module, inputs: Tensor) -> int:
    """How many classes the module has logits for, as it shows on these inputs."""
    if isinstance(recipe := vars(module).get("fedcl_recipe"), Recipe):
        return recipe.outputs
    first = next(module.parameters(), inputs)
    try:
        with torch.no_grad(), seeded(0):
            logits = module.eval()(inputs.to(first))
    except Exception as error:  # The user's own code may raise anything.
        cause = f"on inputs of the shape {tuple(inputs.shape)} it raised {type(error).__name__}"
        raise InputError(f"{cause}: {error}", "model") from error
    if not (isinstance(logits, Tensor) and logits.ndim == 2):
        raise InputError("it must return one tensor of logits, shaped (rows, classes)", "model")
    return logits.shape[1]
