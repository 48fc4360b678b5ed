"""A private site's score on one task: one Gaussian release of how much was lost, and how much not.

Each row has a loss from 0 to 1, and adds the pair (loss, 1 - loss), whose length is at most 1. A
group adds the mean of its rows' pairs.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray

from fedcl.data import Catalog, Indices
from fedcl.privacy.mechanism import Mechanism

_SIGNIFICANT = 4
"""A score is given only where the count is so many deviations of its noise."""
_WORST_SQUARE = 3
"""In variances of a target. Under `data.public` that is an error of half of its range."""


def noisy_score(
    mechanism: Mechanism, catalog: Catalog, scores: NDArray[np.float64], units: Indices
) -> tuple[float | None, int]:
    """The accuracy or the RMSE of some rows, and the number of their `units`, both with noise.

    `scores` says of each row whether it was right, or has its squared error.
    """
    worst = _WORST_SQUARE * np.mean(np.square(catalog.targets["std"])) if catalog.targets else None
    losses = np.nan_to_num(1 - scores if worst is None else scores / worst, nan=1).clip(0, 1)
    _, of_row, sizes = np.unique(units, return_inverse=True, return_counts=True)
    lost = float((losses / sizes[of_row]).sum())
    pair = torch.tensor([lost, len(sizes) - lost], dtype=torch.float64)
    mechanism.randomness("scores").add_noise(pair, mechanism.score_noise)
    count = float(pair.sum())
    if count < _SIGNIFICANT * math.sqrt(2) * mechanism.score_noise:
        return None, 0
    loss = min(max(float(pair[0]) / count, 0), 1)
    return 1 - loss if worst is None else math.sqrt(loss * worst), math.ceil(count)
