"""Histograms of a model's outputs, from which AUROC and the like are pooled over clients."""

import math

import torch
from torch import Tensor

from fedcl.metrics.continual import mean
from fedcl.metrics.names import Metric
from fedcl.metrics.ranking import auprc, auroc

RANKING_METRICS: tuple[Metric, ...] = ("auroc", "auprc")
_LARGEST_LOGIT = 40.0
_BINS_PER_UNIT = 64
"""Near a logit of 0. Further out a bin's width is 1/64 of the logit."""
_MOST_BINS = 1 << 15
"""Over all labels. Many labels get wider bins."""


def binned(values: Tensor, per_unit: int) -> tuple[Tensor, int]:
    """Each logit's bin, and the number of bins. They are evenly spaced in its asinh."""
    half = math.ceil(math.asinh(_LARGEST_LOGIT) * per_unit)
    bins = (values.double().nan_to_num().asinh() * per_unit).round().clamp(-half, half)
    return bins.long() + half, 2 * half + 1


def logit_histograms(logits: Tensor, positive: Tensor, counted: Tensor | None = None) -> Tensor:
    """Of the shape (labels, 2, bins): the negative and the positive rows in each bin of a logit.

    The arguments are by row and label.
    """
    labels = logits.shape[1]
    room = _MOST_BINS / (2 * math.asinh(_LARGEST_LOGIT) * labels)
    bins, count = binned(logits, max(4, min(_BINS_PER_UNIT, int(room))))
    cells = (2 * torch.arange(labels, device=bins.device) + positive) * count + bins
    cells = cells.flatten() if counted is None else cells[counted]
    return cells.bincount(minlength=labels * 2 * count).view(labels, 2, count)


def ranking_figures(histograms: Tensor) -> dict[Metric, float | None]:
    """The means over the labels that have both positive and negative rows."""
    by_label = histograms.numpy()
    return {
        "auroc": mean(auroc(*counts) for counts in by_label),
        "auprc": mean(auprc(*counts) for counts in by_label),
    }
