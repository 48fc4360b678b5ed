"""How a metric differs between clients."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

_SCORES = ("final", "average_incremental", "omega_new", "learning_curve_area")
_HARMS = ("forgetting", "intransigence", "trace_overlap")


def spread(metric: str, values: Mapping[str, float], lower_is_better: bool) -> dict[str, Any]:
    """`values` is by client, and not empty. A client whose value is NaN is the worst."""
    figures = np.fromiter(values.values(), float, len(values))
    turned = metric in _HARMS or (lower_is_better and metric in _SCORES)
    merit = -figures if turned else figures
    worst = int(merit.argmin())  # NumPy takes the first NaN for the least
    best = int(np.where(np.isnan(merit), -math.inf, merit).argmax())
    with np.errstate(invalid="ignore", over="ignore"):
        return {
            "worst": float(figures[worst]),
            "worst_client": list(values)[worst],
            "median": float(np.median(figures)),
            "best": float(figures[best]),
            "std": float(figures.std()),
        }
