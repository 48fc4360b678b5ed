"""A small convolutional network over time."""

from collections import OrderedDict
from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from fedcl.core.errors import InputError
from fedcl.models.mlp import Layers, dense_layers
from fedcl.models.model import Dropout, Shape
from fedcl.models.relative import Layered


class Conv1D(Layered):
    """Convolutions along a window of a time series, each of which halves it, then dense layers."""

    standard_layers: ClassVar[bool] = True

    channels: tuple[PositiveInt, ...] = (32, 32)
    """The channels of each convolution. Add one for each doubling of a long window."""
    kernel: PositiveInt = 5
    """How many steps each kernel spans. Raise it for slow patterns."""
    hidden: tuple[PositiveInt, ...] = (64,)
    """The width of each hidden dense layer."""
    dropout: Dropout = 0.0
    """The share of hidden dense units dropped in training. Raise it if the model overfits."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        if len(input_shape) != 2:
            raise InputError(
                f"'{self.kind}' needs series (columns, time), and these examples have the shape "
                f"{input_shape}. Set data.window, or use 'mlp'.",
                "model",
            )
        # As images one pixel high, because clients' 2D convolutions are batched faster.
        width, steps = input_shape
        padding = self.kernel // 2
        layers: Layers = OrderedDict(image=nn.Unflatten(2, (1, steps)))
        for number, channels in enumerate(self.channels, 1):
            layers[f"conv{number}"] = nn.Conv2d(
                width, channels, (1, self.kernel), stride=(1, 2), padding=(0, padding)
            )
            layers[f"conv{number}_relu"] = nn.ReLU()
            width = channels
            steps = (steps + 2 * padding - self.kernel) // 2 + 1
        layers |= dense_layers((width * steps, *self.hidden), outputs, self.dropout)
        return self.in_a_row(layers)
