"""Random changes to the rows that are trained on: the scenario's `training.augment`.

An augmentation is written for one row, and runs under `torch.func.vmap` with that row's own random
numbers. So it serves a fetched batch and a method's replayed batch alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import torch
from pydantic import ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor
from torch.func import vmap

from fedcl.core.errors import InputError
from fedcl.core.importing import import_object
from fedcl.core.options import Component
from fedcl.core.registry import Registry
from fedcl.data import Catalog
from fedcl.data.scaling import Scaling
from fedcl.data.transforms import RowKeys
from fedcl.methods.draws import Draws

Share = Annotated[float, Field(gt=0, le=1)]


class Augmentation(Component):
    """One random change to a training row."""

    spatial: ClassVar[bool] = True
    """Whether it moves pixels, and so needs rows that are images."""

    def apply(self, x: Tensor, random: Draws, black: Tensor) -> Tensor:
        """The changed row. `black` is what a stored 0 is after scaling, for each channel."""
        raise NotImplementedError


class Crop(Augmentation):
    """Pads the image with black, and cuts a window of its old size at a random place."""

    padding: PositiveInt = 4
    """The pixels added on each side, which is the furthest that the image moves. 4 is usual for
    images of 32 x 32."""

    def apply(self, x: Tensor, random: Draws, black: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        down, right = random.integers(2 * self.padding + 1, 2) - self.padding
        rows = torch.arange(height, device=x.device)[:, None] + down
        columns = torch.arange(width, device=x.device) + right
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        sources = ((rows * width + columns) * inside).flatten()
        moved = x.flatten(1).gather(1, sources.expand(len(x), -1))
        return torch.where(inside, moved.view(x.shape), black)


class Flip(Augmentation):
    """Mirrors the image from left to right. It does not suit digits or letters."""

    probability: Share = 0.5
    """The chance that a row is mirrored. Lower it if mirrored images are rare in the test rows."""

    def apply(self, x: Tensor, random: Draws, black: Tensor) -> Tensor:
        return torch.where(random.uniform(1) < self.probability, x.flip(-1), x)


class Resize(Augmentation):
    """Cuts out a random part, and resizes it bilinearly to the size of the whole image."""

    scale: tuple[Share, Share] = (0.08, 1.0)
    """The least and the most of the image's area that the part covers. Raise the first to about 0.5
    for small images."""
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """The least and the most that the part's width is of its height. `[1, 1]` distorts nothing."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, (least, most) in {"scale": self.scale, "ratio": self.ratio}.items():
            if least > most:
                raise InputError("the smaller number comes first", key)
        return self

    def apply(self, x: Tensor, random: Draws, black: Tensor) -> Tensor:
        height, width = x.shape[-2:]
        size, shape, top, left = random.uniform(4)
        area = height * width * (self.scale[0] + size * (self.scale[1] - self.scale[0]))
        ratio = self.ratio[0] * torch.exp(shape * math.log(self.ratio[1] / self.ratio[0]))
        rows = _stretch(height, (area / ratio).sqrt(), top)
        return (rows @ x @ _stretch(width, (area * ratio).sqrt(), left).T).to(x.dtype)


def _stretch(size: int, length: Tensor, place: Tensor) -> Tensor:
    """The matrix that resizes a stretch of an axis to `size` pixels. `place` is from 0 to 1."""
    length = length.round().clamp(1, size)
    start = (place * (size - length + 1)).floor()
    pixels = torch.arange(size, device=length.device, dtype=length.dtype)
    sources = start + torch.minimum(((pixels + 0.5) * length / size - 0.5).relu(), length - 1)
    return (1 - (sources[:, None] - pixels).abs()).relu()


class OwnAugmentation(Augmentation):
    """Calls a user's `name(x, random, **options)`."""

    model_config = ConfigDict(extra="allow")
    spatial: ClassVar[bool] = False
    function: ClassVar[Callable[..., Tensor]]

    def apply(self, x: Tensor, random: Draws, black: Tensor) -> Tensor:
        return type(self).function(x.clone(), random, **(self.model_extra or {}))


_wrapped: dict[Any, type[Augmentation]] = {}


def _adapt(kind: str, folder: Path) -> type[Augmentation]:
    found = import_object(kind, folder)
    if found not in _wrapped:  # one class per function, so that equal scenarios compare equal
        members = {"function": found, "__module__": __name__}
        _wrapped[found] = type("OwnAugmentation", (OwnAugmentation,), members)
    return _wrapped[found]


AUGMENTATIONS = Registry(
    "augmentations", Augmentation, {"crop": Crop, "flip": Flip, "resize": Resize}, _adapt
)


@dataclass(frozen=True)
class Augmenter:
    """A run's augmentations. They change only rows that are fetched to train."""

    augmentations: Sequence[Augmentation]
    black: Tensor
    classes: int = 0
    """Where the targets are masks, which move with their images, how many classes they have."""

    @classmethod
    def of(cls, augmentations: Sequence[Augmentation], catalog: Catalog) -> "Augmenter":
        """The augmenter for rows of this data, on the CPU in float64."""
        shape = catalog.input_shape
        black = torch.zeros((), dtype=torch.float64)
        if augmentations and len(shape) == 3:
            scaler = Scaling.from_record(catalog.record["scaling"]).on(
                shape, black.device, black.dtype
            )
            black = scaler(black.new_zeros(shape[0], 1, 1))
        return cls(augmentations, black, catalog.outputs if catalog.target_kind == "masks" else 0)

    def __call__(self, inputs: Tensor, targets: Tensor, keys: RowKeys) -> tuple[Tensor, Tensor]:
        if not self.augmentations or (bits := keys.random_bits()) is None:
            return inputs, targets
        row_keys = torch.from_numpy(bits.astype(np.int32)).to(inputs.device)
        return self.with_targets(inputs, targets, row_keys)

    def with_targets(self, inputs: Tensor, targets: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """As `keyed`. A mask moves with its image, and is ignored where that was padded."""
        if not self.classes:
            return self.keyed(inputs, keys), targets
        classes = torch.arange(-1, self.classes, device=inputs.device)[:, None, None]
        planes = (targets[:, None] == classes).to(inputs.dtype)
        moved = replace(self, black=(classes < 0).to(inputs.dtype)).keyed(planes, keys)
        return self.keyed(inputs, keys), moved.max(1).indices - 1

    def to(self, device: torch.device, dtype: torch.dtype) -> "Augmenter":
        """The same augmenter for inputs on `device` in `dtype`."""
        return replace(self, black=self.black.to(device, dtype))

    def keyed(self, inputs: Tensor, keys: Tensor) -> Tensor:
        """Each row after all augmentations, with the random numbers of its own int32 key."""

        def one(x: Tensor, key: Tensor) -> Tensor:
            random = Draws(key, x.dtype)
            for augmentation in self.augmentations:
                x = augmentation.apply(x, random, self.black)
            return x

        changed: Tensor = vmap(one)(inputs, keys)
        return changed

    def check(self, shape: tuple[int, ...]) -> None:
        """Raise InputError unless each augmentation turns a row of this shape into another."""
        rows = self.black.new_zeros(2, *shape)
        for place, augmentation in enumerate(self.augmentations):
            key = f"training.augment.{place}"
            kind = augmentation.kind
            if augmentation.spatial and len(shape) != 3:
                cause = f"'{kind}' needs images, and the model's inputs have the shape {shape}"
                raise InputError(cause, key)
            try:
                alone = replace(self, augmentations=[augmentation])
                result = alone.keyed(rows, torch.arange(2, dtype=torch.int32, device=rows.device))
                form = result.dtype, result.shape
            except Exception as error:  # The user's own code may raise anything.
                raise InputError(
                    f"{kind}(x, random, **options) raised {type(error).__name__}: {error} It must "
                    "return one row, draw from `random` alone, and choose with torch.where, not "
                    "`if`.",
                    key,
                ) from error
            if form != (rows.dtype, rows.shape):
                raise InputError(
                    f"'{kind}' turns a row of {rows.dtype} {shape} into {result.dtype} "
                    f"{tuple(result.shape[1:])}. It must keep both, because scored rows are not "
                    "augmented.",
                    key,
                )
