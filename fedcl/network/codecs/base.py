"""What a codec is. It sees flat float32 or float64 values, and never changes them in place."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from fedcl.core.options import Component
from fedcl.network.encoded import Array


class Codec(Component):
    """Encodes values as flat arrays, and decodes them. This base class loses nothing."""

    @property
    def contracts(self) -> bool:
        """Whether its error stays below its largest value, so that feeding it back is stable."""
        return True

    def encode(self, values: Tensor, rng: np.random.Generator) -> tuple[Array, ...]:
        """The arrays to send. A NaN or inf must decode to one, for the server to reject it."""
        return (values,)

    def decode(self, arrays: tuple[Array, ...], count: int) -> Tensor:
        """The `count` values. Both arguments are untrusted: raise ValueError unless they agree."""
        return only_tensor(arrays, count, torch.float32, torch.float64)


class Exact(Codec):
    """Every value travels as it is."""


class Sparsifier(Codec):
    """Chooses which values of a whole part are sent. The others count as zero."""

    error_feedback: bool = True
    """Whether a client adds what it left out to its next update. Turn it off to save each client a
    residual as large as the model; what is left out is then lost."""

    @abstractmethod
    def keeps(self, count: int) -> int:
        """How many of `count` values are sent. The receiver holds a message to this."""

    @abstractmethod
    def select(self, values: Tensor, rng: np.random.Generator) -> Tensor:
        """The `keeps(len(values))` positions to send, int64 and ascending."""


def only_tensor(arrays: tuple[Array, ...], count: int, *dtypes: torch.dtype) -> Tensor:
    """The one tensor in `arrays`, if it has that length and one of those types."""
    match arrays:
        case [Tensor() as tensor] if tensor.shape == (count,) and tensor.dtype in dtypes:
            return tensor
    raise ValueError(f"expected {count} values of {' or '.join(map(str, dtypes))}")
