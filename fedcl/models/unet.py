"""A small U-Net (Ronneberger et al. 2015), which gives each pixel a logit for each class.

It departs from the paper in three ways. Convolutions are padded, so that a mask is as large as its
image. Each is followed by GroupNorm, which has no statistics to average over unlike clients. And
the lowest level's mean over the image is added to it, so that a pixel's class can depend on all of
the object.
"""

import math
from itertools import pairwise
from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.models.model import Model, Shape, image_shape

_GROUPS = 4


class UNet(Model):
    """A U-Net for masks, on images of any size."""

    standard_layers: ClassVar[bool] = True

    channels: Annotated[tuple[PositiveInt, ...], Field(min_length=2)] = (16, 32, 64)
    """The channels of each level. Each level halves the image, so add some for large images."""

    def check_outputs(self, shape: Shape) -> None:
        if len(shape) != 3:
            raise InputError("'unet' gives a mask. Name the masks under data.label.", "model")

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth, _, _ = image_shape(input_shape, "unet")
        return UNetwork(depth, self.channels, outputs)


class UNetwork(nn.Module):
    """Levels that go down to a coarse picture, and up again with the detail of each."""

    def __init__(self, depth: int, channels: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise((depth, *channels)))
        self.context = nn.Linear(channels[-1], channels[-1])
        self.up = nn.ModuleList(_block(low + high, high) for low, high in pairwise(channels[::-1]))
        self.head = nn.Conv2d(channels[0], outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        details: list[Tensor] = []
        for block in self.down:
            x = block(functional.max_pool2d(x, 2, ceil_mode=True) if details else x)
            details.append(x)
        x = x + self.context(x.mean((2, 3)))[..., None, None]
        for block, detail in zip(self.up, details[-2::-1], strict=True):
            x = block(torch.cat([functional.interpolate(x, detail.shape[2:]), detail], 1))
        logits: Tensor = self.head(x)
        return logits


def _block(inputs: int, channels: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in (inputs, channels):
        layers.append(nn.Conv2d(width, channels, 3, padding=1, bias=False))
        layers += nn.GroupNorm(math.gcd(_GROUPS, channels), channels), nn.ReLU()
    return nn.Sequential(*layers)
