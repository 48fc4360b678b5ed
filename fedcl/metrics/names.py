"""The metrics that a summary holds, and that a scenario can ask for."""

from typing import Literal, get_args

Metric = Literal[
    "final",
    "forgetting",
    "backward_transfer",
    "forward_transfer",
    "omega_base",
    "omega_new",
    "omega_all",
    "intransigence",
    "forgetting_ratio",
    "learning_curve_area",
    "model_size_efficiency",
    "sample_storage_efficiency",
    "compute_efficiency",
    "trace_overlap",
    "average_incremental",
    "pooled",
    "baseline",
    "balanced_accuracy",
    "macro_f1",
]
METRICS: tuple[Metric, ...] = get_args(Metric)
NEED_CLASSIFIER: tuple[Metric, ...] = ("baseline", "balanced_accuracy", "macro_f1")
PER_CLIENT = tuple(name for name in METRICS if name not in ("pooled", *NEED_CLASSIFIER))
"""The metrics that are means over clients. The others are taken over all clients' rows at once."""
NEED_REFERENCE: tuple[Metric, ...] = (
    "omega_base",
    "omega_all",
    "intransigence",
    "forgetting_ratio",
)
