"""Small networks that are put together from many kinds of part. Each part maps 8 values to 8."""

import random

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)


class TimeFirst(nn.Module):
    """Its layer sees (time, rows, values), and starts too small for outputs to show a leak."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=1e-3)

    def forward(self, x):
        h = x.view(-1, 4, 2).transpose(0, 1)
        return (h + self.second(self.first(h).tanh())).transpose(0, 1).flatten(1)


class ZeroGate(Part):
    """Mixes rows behind a layer that starts at zero."""

    def __init__(self):
        super().__init__()
        nn.init.zeros_(self.layer.weight)

    def forward(self, x):
        return x + self.layer(x.mean(0, keepdim=True).expand_as(x)) if self.training else x


class LateMixing(Part):
    """Mixes rows only once their values are large."""

    def forward(self, x):
        h = self.layer(x)
        return h / (h.abs().max() / 20).clamp(min=1)


class Chunked(Part):
    def forward(self, x):
        return torch.cat([self.layer(rows) for rows in x.split(24)])


class Shared(Part):
    def forward(self, x):
        return self.layer(self.layer(x).tanh())


class Unused(Part):
    def forward(self, x):
        return x


class Sometimes(Part):
    """Uses its layer in every other step, by a count in a plain attribute."""

    calls = 0

    def forward(self, x):
        self.calls += self.training
        return self.layer(x) if self.calls % 2 else x


class Branching(Part):
    def forward(self, x):
        return self.layer(x) if x[0, 0] > 0 or not self.training else x


class Bare(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, x):
        return x * self.scale


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(2, 1, batch_first=True)
        self.register_buffer("mask", nn.Transformer.generate_square_subsequent_mask(4))

    def forward(self, x):
        h = x.view(-1, 4, 2)
        return x + self.attend(h, h, h, attn_mask=self.mask)[0].flatten(1)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(2, 2, batch_first=True)

    def forward(self, x):
        return self.gru(x.view(-1, 4, 2))[0].flatten(1)


class Assigned(nn.Module):
    """A running scale that the pass uses before it assigns a new one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(8))

    def forward(self, x):
        out = x * self.scale
        if self.training:
            self.scale = 0.9 * self.scale + 0.1 / (1 + x.detach().abs().mean(0))
        return out


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        if self.training:
            self.steps += 1
        return x / (1 + self.steps / 10)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("last", torch.zeros(8), persistent=False)

    def forward(self, x):
        out, self.last = x + self.last, x.detach().mean(0) if self.training else self.last
        return out


class Extra(nn.Module):
    seen = 0

    def forward(self, x):
        self.seen += len(x) * self.training
        return x / (1 + self.seen / 500)

    def get_extra_state(self):
        return {"seen": self.seen, "unit": "rows"}

    def set_extra_state(self, state):
        self.seen = state["seen"]


class Clamped(Part):
    def forward(self, x):
        self.layer.weight.data = self.layer.weight.data.clamp(-0.2, 0.2)
        return self.layer(x)


class Following(Part):
    """A frozen copy that follows the trained layer."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Linear(8, 8).requires_grad_(False)

    def forward(self, x):
        if self.training:
            self.teacher.weight.data.lerp_(self.layer.weight.data, 0.3)
        return self.layer(x) + self.teacher(x.detach())


class Listed(Part):
    """Reaches its weight through a list of its own."""

    def __init__(self):
        super().__init__()
        self.kept = [self.layer.weight]

    def forward(self, x):
        return functional.linear(x, self.kept[0])


class ClippedBackward(Part):
    def forward(self, x):
        h = self.layer(x)
        if h.requires_grad:
            h.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        return h


class Checkpointed(Part):
    def forward(self, x):
        return checkpoint(lambda h: self.layer(h).tanh(), x, use_reentrant=False)


class NoTrainValue(Part):
    def forward(self, x):
        return self.layer(x)

    def train(self, mode=True):
        super().train(mode)


class Noisy(nn.Module):
    def forward(self, x):
        return x * random.uniform(0.9, 1.1) * np.random.uniform(0.9, 1.1) if self.training else x


def gradient_hook():
    layer = nn.Linear(8, 8)
    layer.bias.register_hook(lambda gradient: gradient * 0)
    return layer


def forward_hook():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda _, __, out: out * 0.5)
    return layer


PARTS = {
    **{kind.__name__: kind for kind in (*Part.__subclasses__(), TimeFirst, Bare, Attention)},
    **{kind.__name__: kind for kind in (Recurrent, Assigned, Counting, Cached, Extra)},
    "dense": lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh()),
    "batch_norm": lambda: nn.BatchNorm1d(8),
    "cumulative_norm": lambda: nn.BatchNorm1d(8, momentum=None),
    "layer_norm": lambda: nn.LayerNorm(8),
    "gradient_hook": gradient_hook,
    "forward_hook": forward_hook,
    "pruned": lambda: prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
}


class Assembled(nn.Module):
    """The head is assigned before the layers that come before it."""

    def __init__(self, input_shape, outputs, parts=(), head_first=True):
        super().__init__()
        entry, head = nn.Linear(input_shape[-1] * input_shape[-2], 8), nn.Linear(8, outputs)
        if head_first:
            self.head = head
        self.entry = entry
        self.body = nn.Sequential(*[(PARTS | {"Noisy": Noisy})[name]() for name in parts])
        self.head = head

    def forward(self, x):
        return self.head(self.body(self.entry(x.flatten(1)).tanh()))


class Ending(Assembled):
    """Ends in a way that cannot work, or that needs care."""

    def __init__(self, input_shape, outputs, how):
        super().__init__(input_shape, outputs)
        self.how = how

    def forward(self, x):
        logits = super().forward(x)
        return {
            "tuple in training": lambda: (logits, logits) if self.training else logits,
            "dict": lambda: {"logits": logits},
            "nothing": lambda: None,
            "softmax": lambda: logits.softmax(1),
            "sigmoid": logits.sigmoid,
            "labels": lambda: logits.long(),
            "detached": logits.detach,
            "raises": lambda: logits.view(3, 5),
            "breaks backward": lambda: logits.exp().add_(1),
            "log softmax": lambda: logits.log_softmax(1),
            "squeeze": logits.squeeze,
            "dropout": lambda: functional.dropout(logits),
        }[self.how]()
