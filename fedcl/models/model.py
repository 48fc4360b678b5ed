"""What a scenario's `model` is."""

from abc import abstractmethod
from typing import Annotated, ClassVar

from pydantic import Field
from torch import nn

from fedcl.core.errors import InputError
from fedcl.core.options import Component
from fedcl.core.tensors import Tensors
from fedcl.models.objectives import Classification, Objective

Shape = tuple[int, ...]
Dropout = Annotated[float, Field(ge=0, lt=1)]


class Model(Component):
    """A recipe for a network."""

    objective: ClassVar[Objective] = Classification()
    rowwise: ClassVar[bool] = True
    """Known to treat the rows of a batch separately. Other models are probed before batching."""

    @abstractmethod
    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        """A new network. The caller seeds torch's generator."""

    def constants(self, input_shape: Shape, seed: int, client: int | None) -> Tensors:
        """Buffers that follow from the seed, and so never travel. Only a model with
        `personal_constants` is asked for a client's own."""
        return {}

    @property
    def personal_constants(self) -> bool:
        return False

    @property
    def variants(self) -> int:
        """How many sets of constants the steps of training take turns with."""
        return 1


def image_shape(input_shape: Shape, kind: str) -> tuple[int, int, int]:
    if len(input_shape) != 3:
        raise InputError(
            f"'{kind}' needs images (channels, height, width), and these examples have the shape "
            f"{input_shape}. Use 'mlp'.",
            "model",
        )
    return input_shape[0], input_shape[1], input_shape[2]
