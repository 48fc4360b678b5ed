"""A dense network for tables, which begins as a linear model and adds what that misses.

outputs = head([hidden(bins(x), log(x), tame(x)), 1.5 tame(x)])

`tame` leaves three standard deviations as they are and is logarithmic beyond, so no outlier can
blow training up. `bins` is the piecewise linear encoding of Gorishniy et al. (2022), with fixed
edges in place of quantiles, which no site need disclose. It lets one unit learn a threshold.
"""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import pairwise
from math import prod
from typing import ClassVar, Self

import torch
from pydantic import NonNegativeFloat, PositiveInt, PrivateAttr
from torch import Tensor, nn

from fedcl.data import Catalog
from fedcl.models.model import Dropout, Shape
from fedcl.models.relative import Centred, Forecaster, Past

_LINEAR_RANGE = 3.0
_BINS = 12
_BINNED_RANGE = 2.6
_LOG_KNEE = 20.0
"""The logarithm turns linear within a standard deviation over this of the column's own zero."""
_SHORTCUT_GAIN = 1.5
"""The linear part learns this much faster than the hidden layers, and decays that much less."""


class Tabular(Forecaster):
    """Dense layers on embedded numbers, beside a linear path from the inputs to the outputs. A
    forecast is of the change from the target's last value."""

    standard_layers: ClassVar[bool] = True
    inputs_reach_head: ClassVar[bool] = True

    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The width of each hidden layer."""
    detail: NonNegativeFloat = 1.0
    """How much the bins of each number count. Lower it if a small table is overfitted. 0 leaves
    the bins out, which suits hundreds of columns, such as an encoder's features."""
    dropout: Dropout = 0.0
    """The share of hidden units dropped in training. Raise it if the model overfits."""

    _zeros: dict[int, float] = PrivateAttr({})
    """For each input that holds a number, where the column's own zero lies after scaling."""

    def for_data(self, catalog: Catalog) -> Self:
        recipe = super().for_data(catalog)
        recipe._zeros = _zeros_of_numbers(catalog)
        return recipe

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        inputs = prod(input_shape)
        bins = Bins(self._zeros if self.detail else {}, self.detail)
        widths = (bins.width + inputs, *self.hidden)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for number, (before, width) in enumerate(pairwise(widths), 1):
            layers[f"fc{number}"] = nn.Linear(before, width)
            layers[f"fc{number}_relu"] = nn.ReLU()
            if self.dropout:
                layers[f"fc{number}_dropout"] = nn.Dropout(self.dropout)
        head = nn.Linear((widths[-1] if self.hidden else bins.width) + inputs, outputs)
        nn.init.zeros_(head.weight)
        nn.init.zeros_(head.bias)
        return TabularNetwork(bins, nn.Sequential(layers), head, self._pasts, self.relative)


class Bins(nn.Module):
    """Embeds each number by its logarithm and by how far it has passed each of some edges.

    The edges lie on a scale between the linear and the logarithmic one, so that the bulk of a
    skewed column does not fall into one bin.
    """

    columns: Tensor
    zeros: Tensor
    centres: Tensor

    def __init__(self, zeros: Mapping[int, float], gain: float) -> None:
        super().__init__()
        self.gain = gain
        self.width = len(zeros) * (_BINS + 1)
        constants = {
            "columns": torch.tensor(list(zeros), dtype=torch.int64),
            "zeros": torch.tensor(list(zeros.values())),
            "centres": torch.linspace(1 - _BINS, _BINS - 1, _BINS),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    def forward(self, x: Tensor) -> list[Tensor]:
        if not self.width:
            return []
        latest = x.reshape(*x.shape[:2], -1)[:, :, -1]  # of a window, its last row
        numbers = latest.index_select(1, self.columns)
        log = (
            _signed_log(_LOG_KNEE * (numbers - self.zeros)) - _signed_log(-_LOG_KNEE * self.zeros)
        ) / 2
        position = (_tame(numbers) + log) * ((_BINS - 1) / _BINNED_RANGE)
        passed = (position[:, :, None] - self.centres).clamp(-1, 1)
        return [log, self.gain * passed.flatten(1)]


class TabularNetwork(nn.Module):
    """The network of `Tabular`. Inputs that a later task adds come last in both of its paths."""

    def __init__(
        self,
        bins: Bins,
        hidden: nn.Sequential,
        head: nn.Module,
        pasts: tuple[Past, ...],
        relative: bool,
    ) -> None:
        super().__init__()
        self.bins = bins
        self.hidden = hidden
        self.head = head
        self.pasts = pasts
        self.relative = relative

    def forward(self, x: Tensor) -> Tensor:
        if not self.pasts:
            return self._outputs(x)
        centred = Centred.of(x, self.pasts, in_spreads=self.relative)
        # The last row keeps its level, so that a series can be seen to return to its mean.
        inputs = torch.cat([centred.inputs[:, :, :-1], x[:, :, -1:]], 2)
        return centred.forecasts(self._outputs(inputs))

    def _outputs(self, x: Tensor) -> Tensor:
        tamed = _tame(x.flatten(1))
        features = self.bins(x)
        if len(self.hidden):
            features = [self.hidden(torch.cat([*features, tamed], 1))]
        outputs: Tensor = self.head(torch.cat([*features, _SHORTCUT_GAIN * tamed], 1))
        return outputs


def _tame(x: Tensor) -> Tensor:
    """The identity within three standard deviations, and logarithmic beyond."""
    within = x.clamp(-_LINEAR_RANGE, _LINEAR_RANGE)
    return within + _signed_log(x - within)


def _signed_log(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def _zeros_of_numbers(catalog: Catalog) -> dict[int, float]:
    """Empty unless the rows are those of a table."""
    record = catalog.record
    agreement = record.get("agreement", {})
    numbers = set(agreement.get("features", ())).difference(agreement.get("categories", ()))
    means = record["scaling"]["mean"]
    stds = record["scaling"]["std"]
    return {
        at: -means[at] / stds[at] if means and stds else 0.0
        for at, column in enumerate(record["columns"])
        if column in numbers
    }
