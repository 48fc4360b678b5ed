"""Small convolutional networks.

Both pool before the ReLU, which is the same function on a quarter of the values.
"""

import math
from collections import OrderedDict
from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from fedcl.core.errors import InputError
from fedcl.models.mlp import Layers, dense_layers
from fedcl.models.model import Dropout, Model, Shape, image_shape


class CNN(Model):
    """Convolutions, each with a 2x2 max-pool and ReLU, then dense layers."""

    standard_layers: ClassVar[bool] = True

    channels: tuple[PositiveInt, ...] = (16, 32)
    """The channels of each convolution. One that would leave under 2x2 pixels is padded."""
    kernel: PositiveInt = 5
    """The side of each kernel. Use 3 for small images."""
    hidden: tuple[PositiveInt, ...] = (128,)
    """The width of each hidden dense layer."""
    dropout: Dropout = 0.0
    """The share of hidden dense units dropped in training. Raise it if the model overfits."""
    batch_norm: bool = False
    """Whether each convolution is normalised over the batch. It can speed up training, but its
    statistics average poorly over unlike clients."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth, height, width = image_shape(input_shape, "cnn")
        layers: Layers = OrderedDict()
        for number, channels in enumerate(self.channels, 1):
            pad = self.kernel // 2 if min(height, width) <= self.kernel else 0
            height = (height + 2 * pad - self.kernel + 1) // 2
            width = (width + 2 * pad - self.kernel + 1) // 2
            if min(height, width) < 1:
                raise _too_small(input_shape, number)
            bias = not self.batch_norm
            layers[f"conv{number}"] = nn.Conv2d(
                depth, channels, self.kernel, padding=pad, bias=bias
            )
            if self.batch_norm:
                layers[f"conv{number}_norm"] = nn.BatchNorm2d(channels)
            layers[f"conv{number}_pool"] = nn.MaxPool2d(2)
            layers[f"conv{number}_relu"] = nn.ReLU()
            depth = channels
        widths = (depth * height * width, *self.hidden)
        return nn.Sequential(layers | dense_layers(widths, outputs, self.dropout))


class LeNet(Model):
    """The LeNet of the FedWeIT paper, without its local response normalisation.

    As in its authors' code, weights start with a variance of 1 / inputs, and the head's with twice
    that. torch's own third of it starves a layer whose weights FedWeIT's mask then halves.
    """

    standard_layers: ClassVar[bool] = True

    channels: tuple[PositiveInt, ...] = (20, 50)
    """The channels of each same-padded 5x5 convolution; a 3x3 max-pool of stride 2 follows it."""
    hidden: tuple[PositiveInt, ...] = (800, 500)
    """The width of each hidden dense layer."""
    dropout: Dropout = 0.0
    """The share of hidden dense units dropped in training. Raise it if the model overfits."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth, height, width = image_shape(input_shape, "lenet")
        layers: Layers = OrderedDict()
        for number, channels in enumerate(self.channels, 1):
            if min(height, width) < 2:
                raise _too_small(input_shape, number)
            layers[f"conv{number}"] = nn.Conv2d(depth, channels, 5, padding=2)
            layers[f"conv{number}_pool"] = nn.MaxPool2d(3, 2, ceil_mode=True)
            layers[f"conv{number}_relu"] = nn.ReLU()
            depth = channels
            height = height // 2
            width = width // 2
        widths = (depth * height * width, *self.hidden)
        layers |= dense_layers(widths, outputs, self.dropout)
        for name, layer in layers.items():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
                variance = (2 if name == "head" else 1) / layer.weight[0].numel()
                nn.init.normal_(layer.weight, std=math.sqrt(variance))
                nn.init.zeros_(layer.bias)
        return nn.Sequential(layers)


def _too_small(input_shape: Shape, convolutions: int) -> InputError:
    problem = f"images of the shape {input_shape} are too small for {convolutions} convolutions"
    return InputError(problem, "model.channels")
