"""Forecasts that are made relative to each window, so that series of any size share one model.

This is reversible instance normalisation (Kim et al. 2022), centred on the window's last value:
forecast = last + spread * network((past - last) / spread)
"""

from collections import OrderedDict
from collections.abc import Mapping
from typing import NamedTuple, Self

import torch
from pydantic import PrivateAttr
from torch import Tensor, nn

from fedcl.core.errors import InputError
from fedcl.data import Catalog
from fedcl.models.model import Model

_LEAST_VARIANCE = 1e-8
"""Keeps a flat window from being divided by 0."""


class Past(NamedTuple):
    """The input column that holds a target's past, and the line from its scale to the target's."""

    column: int
    slope: float
    offset: float


class Centred(NamedTuple):
    """Windows in which each target's past is its distance from the last value."""

    inputs: Tensor
    levels: Tensor
    """By row and target, the last value on the target's scale."""
    units: Tensor
    """By row and target, how large a change of 1 is on that scale."""

    @classmethod
    def of(cls, x: Tensor, pasts: tuple[Past, ...], *, in_spreads: bool) -> "Centred":
        """Centres the windows `x`, and with `in_spreads` also divides them by their spread."""
        columns = list(x.unbind(1))
        levels = []
        units = []
        for column, slope, offset in pasts:
            past = columns[column]
            last = past[:, -1:]
            spread = torch.ones_like(last)
            if in_spreads:
                variance = (past - past.mean(1, keepdim=True)).square().mean(1, keepdim=True)
                spread = (variance + _LEAST_VARIANCE).sqrt()
            columns[column] = (past - last) / spread
            levels.append(last * slope + offset)
            units.append(spread * slope)
        return cls(torch.stack(columns, 1), torch.stack(levels, 2), torch.stack(units, 2))

    def forecasts(self, changes: Tensor) -> Tensor:
        """The last values plus these changes. In the `task` setting each task has its own."""
        by_task = changes.unflatten(1, (-1, self.levels.shape[2]))
        forecasts: Tensor = self.levels + self.units * by_task
        return forecasts.flatten(1)


class Relative(nn.Module):
    """Layers in a row, which see each target's past and give its change in the window's units."""

    def __init__(self, layers: Mapping[str, nn.Module], pasts: tuple[Past, ...]) -> None:
        super().__init__()
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.pasts = pasts

    def forward(self, x: Tensor) -> Tensor:
        centred = Centred.of(x, self.pasts, in_spreads=True)
        changes = centred.inputs
        for layer in self.children():
            changes = layer(changes)
        return centred.forecasts(changes)


class Forecaster(Model):
    """A network that can forecast relative to each window."""

    relative: bool = False
    """For a forecast, whether the network predicts the change from the target's last value, in
    units of its spread in the window. Turn it on where series differ in size or drift in level."""

    _pasts: tuple[Past, ...] = PrivateAttr(())

    def for_data(self, catalog: Catalog) -> Self:
        recipe = super().for_data(catalog).model_copy()
        recipe._pasts = _pasts(catalog)
        if self.relative and not recipe._pasts:
            cause = "it is for a forecast that has each target's past among its inputs"
            raise InputError(f"{cause}. Set data.target and data.horizon.", "model.relative")
        if self.relative and catalog.input_shape[1] < 2:
            raise InputError("one row has no spread. Raise data.window.", "model.relative")
        return recipe


class Layered(Forecaster):
    """A network whose layers come in a row."""

    def in_a_row(self, layers: OrderedDict[str, nn.Module]) -> nn.Module:
        """The network of these layers."""
        return Relative(layers, self._pasts) if self.relative else nn.Sequential(layers)


def _pasts(catalog: Catalog) -> tuple[Past, ...]:
    """Each target's past. Empty unless this is a forecast that has them all among its inputs."""
    targets = catalog.targets
    columns = catalog.record["columns"] if targets else []
    if not (targets and targets["forecast"] and set(targets["names"]) <= set(columns)):
        return ()
    scaling = catalog.record["scaling"]
    pasts = []
    for name, mean, std in zip(targets["names"], targets["mean"], targets["std"], strict=True):
        column = columns.index(name)
        input_mean = scaling["mean"][column] if scaling["mean"] else 0.0
        input_std = scaling["std"][column] if scaling["std"] else 1.0
        pasts.append(Past(column, slope=input_std / std, offset=(input_mean - mean) / std))
    return tuple(pasts)
