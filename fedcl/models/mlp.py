"""A multilayer perceptron."""

import math
from collections import OrderedDict
from typing import ClassVar

from pydantic import PositiveInt
from torch import nn

from fedcl.models.model import Dropout, Shape
from fedcl.models.relative import Layered

Layers = OrderedDict[str, nn.Module]


class MLP(Layered):
    """Dense layers with ReLU."""

    standard_layers: ClassVar[bool] = True

    hidden: tuple[PositiveInt, ...] = (200, 200)
    """The width of each hidden layer. Empty for a linear model."""
    dropout: Dropout = 0.0
    """The share of hidden units dropped in training. Raise it if the model overfits."""
    batch_norm: bool = False
    """Whether each hidden layer is normalised over the batch. It can speed up training, but its
    statistics average poorly over unlike clients."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        widths = (math.prod(input_shape), *self.hidden)
        return self.in_a_row(dense_layers(widths, outputs, self.dropout, self.batch_norm))


class Linear(Layered):
    """One dense layer: logistic regression on labels, and least squares on targets."""

    standard_layers: ClassVar[bool] = True

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        return self.in_a_row(dense_layers((math.prod(input_shape),), outputs, dropout=0))


def dense_layers(widths: Shape, outputs: int, dropout: float, batch_norm: bool = False) -> Layers:
    """Named layers, so that adding dropout does not rename a weight."""
    layers: Layers = OrderedDict(flatten=nn.Flatten())
    for number in range(1, len(widths)):
        layers[f"fc{number}"] = nn.Linear(widths[number - 1], widths[number], bias=not batch_norm)
        if batch_norm:
            layers[f"fc{number}_norm"] = nn.BatchNorm1d(widths[number])
        layers[f"fc{number}_relu"] = nn.ReLU()
        if dropout:
            layers[f"fc{number}_dropout"] = nn.Dropout(dropout)
    layers["head"] = nn.Linear(widths[-1], outputs)
    return layers
