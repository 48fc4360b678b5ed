"""ResNet-18 (He et al. 2016), with the tensor names that published weights use."""

from typing import Literal

from torch import Tensor, nn

from fedcl.models.model import Dropout, Model, Shape, image_shape
from fedcl.models.weights import stored_shapes


class ResNet18(Model):
    """Four stages of two residual blocks, with BatchNorm."""

    stem: Literal["auto", "small", "imagenet"] = "auto"
    """`small` is one 3x3 convolution, `imagenet` a strided 7x7 one and a max-pool. `auto` takes
    the stem of `weights`, or else `small` for images of up to 64 pixels a side."""
    dropout: Dropout = 0.0
    """The share of features dropped before the head in training. Raise it if the model overfits."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        depth, *sides = image_shape(input_shape, "resnet18")
        small = self.stem == "small" or (self.stem == "auto" and max(sides) <= 64)
        if self.stem == "auto" and self.weights is not None:
            small = stored_shapes(self.weights).get("conv1.weight", ())[2:] != (7, 7)
        net = nn.Sequential()
        kernel, stride = (3, 1) if small else (7, 2)
        net.add_module("conv1", _convolution(depth, 64, kernel, stride))
        net.add_module("bn1", nn.BatchNorm2d(64))
        net.add_module("relu", nn.ReLU())
        if not small:
            net.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
        depth = 64
        for n, width in enumerate((64, 128, 256, 512), 1):
            net.add_module(f"layer{n}", nn.Sequential(Block(depth, width), Block(width, width)))
            depth = width
        net.add_module("avgpool", nn.AdaptiveAvgPool2d(1))
        net.add_module("flatten", nn.Flatten())
        if self.dropout:
            net.add_module("dropout", nn.Dropout(self.dropout))
        net.add_module("fc", nn.Linear(depth, outputs))
        return net


class Block(nn.Module):
    """Two convolutions and a shortcut. A block that widens also halves the image."""

    def __init__(self, depth: int, width: int) -> None:
        super().__init__()
        stride = 1 if depth == width else 2
        self.conv1, self.bn1 = _convolution(depth, width, 3, stride), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _convolution(width, width, 3, 1), nn.BatchNorm2d(width)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.extend([_convolution(depth, width, 1, stride), nn.BatchNorm2d(width)])

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        total: Tensor = self.bn2(self.conv2(inner)) + self.downsample(x)
        return total.relu()


def _convolution(depth: int, width: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(depth, width, kernel, stride, kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer
