"""Whether a small table has more to teach than a linear model learns.

Hidden layers fit the noise of a few hundred rows, so `fedcl init` leaves them out unless trees can
predict a part of the linear model's errors.
"""

import math
import warnings

import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from torch import Tensor

from fedcl.data import Streams

_MOST_ROWS = 5000
"""With more rows the hidden layers do no harm."""
_FOLDS = 4
_STRETCHES = 20


def is_linear(streams: Streams, overlap: int) -> bool:
    """Whether trees explain no more than chance of what a linear model leaves of the training rows.

    Windows count as fewer rows, since so many of them `overlap`.
    """
    rows = int(streams.roster.sizes.sum())
    if rows > _MOST_ROWS * overlap:
        return False
    x, y = streams.pooled("train", every=math.ceil(rows / _MOST_ROWS))
    if streams.catalog.target_kind == "survival":
        y = _beyond_expected(y)
    by_chance = 1 / math.sqrt(len(x))
    return rows < _STRETCHES or _gain_of_trees(x.flatten(1).numpy(), y.numpy()) < by_chance


def _beyond_expected(y: Tensor) -> Tensor:
    """Each row's event, less the events that its duration would bring at the mean rate."""
    events, durations = y.T
    rate = events.sum() / durations.sum().clamp_min(1e-9)
    surplus: Tensor = events - durations * rate
    return surplus[:, None]


def _gain_of_trees(x: NDArray[np.float32], y: NDArray[np.generic]) -> float:
    """The share of a linear model's squared errors that trees predict, on rows that they left out.

    `y` holds labels, or a line of targets for each row.
    """
    trees = ExtraTreesRegressor(
        n_estimators=30, min_samples_leaf=5, max_features=min(x.shape[1], 20), random_state=0
    )
    # Whole stretches are left out, because neighbouring rows may be alike.
    folds = PredefinedSplit(np.arange(len(x)) * _STRETCHES // len(x) % _FOLDS)
    with warnings.catch_warnings(action="ignore"):  # A rough fit will do.
        if y.ndim > 1:
            errors = y - Ridge().fit(x, y).predict(x).reshape(y.shape)
        elif len(labels := np.unique(y)) > 1:
            errors = (y[:, None] == labels) - LogisticRegression().fit(x, y).predict_proba(x)
        else:
            return 0
        predicted = cross_val_predict(trees, x, errors, cv=folds).reshape(errors.shape)
        return float(1 - np.square(errors - predicted).sum() / np.square(errors).sum())
