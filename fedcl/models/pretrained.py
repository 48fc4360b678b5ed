"""Models of images that scale pixels as their pretrained weights expect."""

from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import (
    Field,
    PositiveFloat,
    PrivateAttr,
)
from torch import Tensor

from fedcl.data import Catalog
from fedcl.data.encoder.checkpoint import Checkpoint
from fedcl.data.encoder.images import check_architecture, pixel_scale
from fedcl.data.scaling import Scaling
from fedcl.models.model import Model


class PretrainedImageModel(Model):
    """A network whose `weights` may come with the mean and deviation that they were trained on."""

    usual_scale: ClassVar[float | None] = None
    """The mean and the deviation where the weights state none."""

    mean: float | tuple[float, float, float] | None = None
    """What is taken from pixels between 0 and 1, for all channels or for each. By default it is the
    value in the configuration of `weights`. Set it for weights that come without one."""
    std: PositiveFloat | tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    """What pixels are then divided by. Choose it as you do `mean`."""
    recipe: Annotated[int, Field(ge=1, le=2)] = 2
    """2 follows the configuration of `weights`. 1 ignores it, and is for runs that began so."""

    _scaling: Scaling = PrivateAttr(Scaling(1))

    @property
    def _follows_weights(self) -> bool:
        return self.weights is not None and self.recipe > 1

    def settled(self) -> Self:
        stated = self._stated_scale() or (self.usual_scale, self.usual_scale)
        found = zip(("mean", "std"), stated, strict=True)
        unset = {name: value for name, value in found if getattr(self, name) is None}
        return self.model_copy(update=unset)

    def _stated_scale(self) -> tuple[Any, Any] | None:
        if self.weights is None or not self._follows_weights:
            return None
        checkpoint = Checkpoint.beside(self.weights, "model.weights")
        if checkpoint is None:
            return None
        check_architecture(checkpoint)
        if (scale := pixel_scale(checkpoint)) is None:
            return None
        mean, std = (values[0] if len(values) == 1 else values for values in scale)
        return mean, std

    def for_data(self, catalog: Catalog) -> Self:
        fitted = self.settled()
        if "scaling" in catalog.record:
            fitted._scaling = Scaling.from_record(catalog.record["scaling"])
        return fitted

    def normalisation(self) -> tuple[Tensor, Tensor] | None:
        """The gain and the shift of each channel. They also undo `data.standardize`."""
        model = self.settled()
        if model.mean is None and model.std is None:
            return None
        data = self._scaling
        data_mean, data_std, mean, std = (
            torch.tensor(values, dtype=torch.float64).view(-1, 1, 1)
            for values in (data.mean or 0, data.std or 1, model.mean or 0, model.std or 1)
        )
        return (data_std / std).float(), ((data_mean - mean) / std).float()
