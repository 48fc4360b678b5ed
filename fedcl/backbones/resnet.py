"""Residual networks (He et al. 2016), with the tensor names of timm and torchvision."""

from collections.abc import Sequence

from torch import Tensor, nn


class Block(nn.Module):
    """Two convolutions and a shortcut."""

    expansion = 1

    def __init__(self, depth: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = convolution(depth, width, kernel=3, stride=stride)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, kernel=3, stride=1)
        self.bn2 = nn.BatchNorm2d(width)
        self.downsample = _shortcut(depth, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn1(self.conv1(x)).relu()
        total: Tensor = self.bn2(self.conv2(inner)) + self.downsample(x)
        return total.relu()


class PaddedBlock(Block):
    """A block whose shortcut has no weights: it skips pixels and adds channels of zeros."""

    def __init__(self, depth: int, width: int, stride: int) -> None:
        super().__init__(depth, width, stride)
        if stride > 1:
            more = (width - depth) // 2
            self.downsample = nn.Sequential(
                nn.MaxPool2d(1, stride), nn.ConstantPad3d((0, 0, 0, 0, more, more), 0)
            )


class Bottleneck(nn.Module):
    """Three convolutions and a shortcut, as in ResNet-50 and deeper networks."""

    expansion = 4

    def __init__(self, depth: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1 = convolution(depth, width, kernel=1, stride=1)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = convolution(width, width, kernel=3, stride=stride)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv3 = convolution(width, 4 * width, kernel=1, stride=1)
        self.bn3 = nn.BatchNorm2d(4 * width)
        self.downsample = _shortcut(depth, 4 * width, stride)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())).relu()
        total: Tensor = self.bn3(self.conv3(inner)) + self.downsample(x)
        return total.relu()


def resnet(
    channels: int,
    blocks: Sequence[int],
    kind: type[Block | Bottleneck],
    small: bool,
    first: int = 64,
) -> nn.Sequential:
    """A network up to its pooled features, with this many `blocks` in each stage.

    A `small` stem is one 3x3 convolution. The other is a strided 7x7 one and a max-pool. The
    `first` stage has so many channels, and each further one twice as many.
    """
    net = nn.Sequential()
    if small:
        stem = convolution(channels, first, kernel=3, stride=1)
    else:
        stem = convolution(channels, first, kernel=7, stride=2)
    net.add_module("conv1", stem)
    net.add_module("bn1", nn.BatchNorm2d(first))
    net.add_module("relu", nn.ReLU())
    if not small:
        net.add_module("maxpool", nn.MaxPool2d(3, stride=2, padding=1))
    depth = first
    for stage, count in enumerate(blocks):
        width = first * 2**stage
        layer = nn.Sequential()
        for place in range(count):
            stride = 2 if stage > 0 and place == 0 else 1
            layer.append(kind(depth, width, stride))
            depth = width * kind.expansion
        net.add_module(f"layer{stage + 1}", layer)
    net.add_module("avgpool", nn.AdaptiveAvgPool2d(1))
    net.add_module("flatten", nn.Flatten())
    return net


def convolution(depth: int, width: int, kernel: int, stride: int) -> nn.Conv2d:
    """A padded convolution without a bias, at He's initial weights."""
    layer = nn.Conv2d(depth, width, kernel, stride=stride, padding=kernel // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


def _shortcut(depth: int, width: int, stride: int) -> nn.Sequential:
    if stride == 1 and depth == width:
        return nn.Sequential()
    return nn.Sequential(convolution(depth, width, kernel=1, stride=stride), nn.BatchNorm2d(width))
