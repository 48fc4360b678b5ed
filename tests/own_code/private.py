"""Models and a learner for private runs."""

import math

from torch import nn

from fedcl.learners.baselines import Finetune


class Undeclared(Finetune):
    """Its parent keeps both guarantees, which says nothing of a subclass."""


class Centred(nn.Module):
    def forward(self, x):
        return x - 0.9 * x.mean(0)


class Counting(nn.Module):
    """It keeps what it was shown last, so it cannot run under `vmap`."""

    last = 0.0

    def forward(self, x):
        before, self.last = self.last, float(x.detach().mean())
        return x + before


def _between_layers(input_shape, outputs, *middle):
    first = nn.Linear(math.prod(input_shape), 5)
    return nn.Sequential(nn.Flatten(), first, *middle, nn.Linear(5, outputs))


def centred(input_shape, outputs):
    return _between_layers(input_shape, outputs, Centred())


def centred_and_counting(input_shape, outputs):
    return _between_layers(input_shape, outputs, Centred(), Counting())


def batch_statistics(input_shape, outputs):
    return _between_layers(input_shape, outputs, nn.BatchNorm1d(5, track_running_stats=False))


def normalised(input_shape, outputs):
    """Its layers take each of the ways to a per-example gradient."""
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding=1, bias=False),
        nn.GroupNorm(2, 4),
        nn.Conv2d(4, 4, 1, groups=2),
        nn.Flatten(2),
        nn.Linear(16, 3),
        nn.LayerNorm(3),
        nn.Flatten(),
        nn.Linear(12, outputs),
    )
