"""A user's own network: `kind: module:name`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from pydantic import ConfigDict
from torch import nn

from fedcl.core.errors import InputError
from fedcl.core.importing import import_object
from fedcl.models.model import Model, Shape


class OwnModel(Model):
    """Calls `name(input_shape, outputs, **options)`."""

    model_config = ConfigDict(extra="allow")
    factory: ClassVar[Callable[..., Any]]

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
        return module


_wrapped: dict[Any, type[Model]] = {}


def adapt(kind: str, folder: Path) -> type[Model]:
    """Wraps a user's `module:name`, which builds an `nn.Module`, as a kind of model."""
    found = import_object(kind, folder)
    if isinstance(found, type) and issubclass(found, Model):
        return found
    if found not in _wrapped:  # one class per factory, so that equal scenarios compare equal
        _wrapped[found] = type("OwnModel", (OwnModel,), {"factory": found, "__module__": __name__})
    return _wrapped[found]
