"""ResNet-18 and ResNet-32 (He et al. 2016), with the tensor names that published weights use."""

from collections import OrderedDict
from typing import ClassVar, Literal

import numpy as np
from torch import Tensor, nn

from fedcl.backbones.resnet import Block, PaddedBlock, resnet
from fedcl.core.errors import InputError
from fedcl.models.model import Dropout, Model, Shape, image_shape
from fedcl.models.pretrained import PretrainedImageModel


class Normalise(nn.Module):
    """Scales each channel. A grey image gets as many channels as the scale has."""

    def __init__(self, gain: Tensor, shift: Tensor) -> None:
        super().__init__()
        self.gain = nn.Buffer(gain, persistent=False)
        self.shift = nn.Buffer(shift, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return images * self.gain + self.shift


class ResNet18(PretrainedImageModel):
    """Four stages of two residual blocks, with BatchNorm."""

    standard_layers: ClassVar[bool] = True

    stem: Literal["auto", "small", "imagenet"] = "auto"
    """`small` is one 3x3 convolution, `imagenet` a strided 7x7 one and a max-pool. `auto` takes
    the stem of `weights`, or else `small` for images of up to 64 pixels a side."""
    dropout: Dropout = 0.0
    """The share of features dropped before the head in training. Raise it if the model overfits."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth, *sides = image_shape(input_shape, "resnet18")
        small = self.stem == "small" or (self.stem == "auto" and max(sides) <= 64)
        if self.stem == "auto" and (shapes := self.given_shapes()):
            small = shapes.get("conv1.weight", ())[2:] != (7, 7)
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if (self.mean, self.std) != (None, None):
            self._check_pixels(depth)
        if normalisation := self.normalisation():
            layers["normalise"] = Normalise(*normalisation)
            depth = max(depth, *map(len, normalisation))
        layers.update(resnet(depth, (2, 2, 2, 2), Block, small).named_children())
        net = nn.Sequential(layers)
        if self.dropout:
            net.add_module("dropout", nn.Dropout(self.dropout))
        net.add_module("fc", nn.Linear(512, outputs))
        return net

    def _check_pixels(self, depth: int) -> None:
        if depth not in (1, 3) and tuple in (type(self.mean), type(self.std)):
            cause = f"the pixels' scale is for 1 or 3 channels, and these images have {depth}"
            raise InputError(cause, "model")
        means = self._scaling.mean or ()
        is_for_fractions = all(0 <= value <= 1 for value in np.atleast_1d(self.mean or 0))
        if self.weights and is_for_fractions and not all(0 <= mean <= 1 for mean in means):
            raise InputError(
                "the weights take pixels between 0 and 1, and these lie elsewhere. Save the images "
                "as uint8, or set model.mean and model.std to theirs.",
                "model.weights",
            )


class ResNet32(Model):
    """The paper's network for CIFAR: three stages of five blocks, with 16, 32 and 64 channels."""

    standard_layers: ClassVar[bool] = True

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth = image_shape(input_shape, "resnet32")[0]
        net = resnet(depth, (5, 5, 5), PaddedBlock, small=True, first=16)
        net.add_module("fc", nn.Linear(64, outputs))
        return net
