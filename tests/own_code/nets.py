"""Networks that users bring. All take 1 x 8 x 8 images."""

import torch
from torch import nn
from torch.nn import functional


class Recurrent(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.lstm, self.head = nn.LSTM(16, 6, batch_first=True), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 4, 16))[0].mean(1))


class Embedded(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.embedding = nn.Embedding(17, 2, padding_idx=0)
        self.mix, self.head = nn.Linear(2, 2), nn.Linear(128, outputs)

    def forward(self, x):
        tokens = (x.flatten(1) * 16).round().long()
        return self.head(self.mix(self.embedding(tokens)).tanh().flatten(1))


class FunctionalDropout(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.body, self.head = nn.Linear(64, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(functional.dropout(self.body(x.flatten(1)).relu(), 0.2, self.training))


class Centred(nn.Module):
    """Mixes the rows of a batch in training, with no layer that says so."""

    def __init__(self, input_shape, outputs):
        super().__init__()
        self.head = nn.Linear(64, outputs)

    def forward(self, x):
        x = x.flatten(1)
        return self.head(x - x.mean(0) if self.training else x)


class BareParameter(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.scale, self.head = nn.Parameter(torch.ones(64)), nn.Linear(64, outputs)

    def forward(self, x):
        return self.head(x.flatten(1) * self.scale)


class Unused(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.spare, self.head = nn.Linear(3, 3), nn.Linear(64, outputs)

    def forward(self, x):
        return self.head(x.flatten(1))


def _around(outputs, *middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), *middle, nn.Linear(8, outputs))


def tied(input_shape, outputs):
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return _around(outputs, first, nn.Tanh(), second, nn.Tanh())


def twice(input_shape, outputs):
    layer = nn.Linear(8, 8)
    return _around(outputs, layer, nn.Tanh(), layer, nn.Tanh())


def frozen(input_shape, outputs):
    net = _around(outputs, nn.Tanh())
    net[1].requires_grad_(False)
    return net


def biases_only(input_shape, outputs):
    """Below the head only biases are trained."""
    body = nn.Sequential(
        nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh(), nn.Linear(6, 4), nn.LayerNorm(4)
    )
    for name, parameter in body.named_parameters():
        parameter.requires_grad_(name.endswith("bias"))
    return nn.Sequential(body, nn.Flatten(), nn.Linear(48, outputs))


def layer_norm(input_shape, outputs):
    return _around(outputs, nn.LayerNorm(8), nn.GELU())


def in_place(input_shape, outputs):
    return _around(outputs, nn.ReLU(inplace=True))


def normed(input_shape, outputs):
    return _around(outputs, nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2))


def convolutional(input_shape, outputs):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding=1),
        nn.GroupNorm(2, 4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=2),
        nn.Dropout2d(0.2),
        nn.Flatten(),
        nn.Linear(64, outputs),
    )


def zeros(input_shape, outputs):
    layer = nn.Linear(input_shape[0], outputs, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def wrong_width(input_shape, outputs):
    return _around(outputs + 1)
