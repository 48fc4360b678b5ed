"""A user's own network: `kind: module:name`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from pydantic import ConfigDict, PrivateAttr
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.core.importing import import_object
from fedcl.core.seeding import seeded
from fedcl.data import Catalog
from fedcl.models.model import Model, Shape


class OwnModel(Model):
    """Calls `name(input_shape, outputs, **options)`."""

    model_config = ConfigDict(extra="allow")
    factory: ClassVar[Callable[..., Any]]

    _is_scaled: bool = PrivateAttr(default=False)
    _takes_whole_numbers: bool = PrivateAttr(default=False)

    def for_data(self, catalog: Catalog) -> Self:
        fitted = super().for_data(catalog).model_copy()
        fitted._is_scaled = "scaling" in catalog.record and bool(catalog.record["scaling"]["std"])
        return fitted

    def create(self, input_shape: Shape, outputs: int) -> nn.Module:
        """fedcl holds all inputs as floats. A network that needs integers gets them back."""
        module = super().create(input_shape, outputs)
        if any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in module.modules()):
            spare = self.build(input_shape, outputs)
            zeros = torch.zeros(2, *input_shape)
            if not runs_on(spare, zeros) and runs_on(spare, zeros.long()):
                if self._is_scaled:
                    cause = "the model takes whole numbers, so set this to false"
                    raise InputError(cause, "data.standardize")
                self._takes_whole_numbers = True
                give_whole_numbers(module)
        return module

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        try:
            module = type(self).factory(input_shape, outputs, **(self.model_extra or {}))
        except Exception as error:
            raise InputError(
                f"{self.kind}(input_shape, outputs, **options) raised "
                f"{type(error).__name__}: {error}",
                "model",
            ) from error
        if not isinstance(module, nn.Module):
            raise InputError(f"{self.kind} gave {type(module).__name__}, not nn.Module", "model")
        if self._takes_whole_numbers:
            give_whole_numbers(module)
        return module


def runs_on(module: nn.Module, inputs: Tensor) -> bool:
    """Whether the module takes inputs of this type, though one may be out of its range."""
    try:
        with torch.no_grad(), seeded(0):
            module.eval()(inputs.to(next(module.parameters(), inputs).device))
    except IndexError:
        return not inputs.is_floating_point()
    except Exception:  # The user's own code may raise anything.
        return False
    return True


def give_whole_numbers(module: nn.Module) -> None:
    """Have the module's inputs turned into integers."""
    module.register_forward_pre_hook(lambda _, given: (given[0].long(), *given[1:]), prepend=True)


_wrapped: dict[Any, type[Model]] = {}


def adapt(kind: str, folder: Path) -> type[Model]:
    """Wraps a user's `module:name`, which builds an `nn.Module`, as a kind of model."""
    found = import_object(kind, folder)
    if isinstance(found, type) and issubclass(found, Model):
        return found
    if found not in _wrapped:  # one class per factory, so that equal scenarios compare equal
        _wrapped[found] = type("OwnModel", (OwnModel,), {"factory": found, "__module__": __name__})
    return _wrapped[found]
