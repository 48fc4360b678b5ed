"""The metrics of a run's summary, as plain functions of scores, counts and sizes."""

from fedcl.metrics.classification import balanced_accuracy, macro_f1, trace_overlap
from fedcl.metrics.continual import (
    average_incremental,
    backward_transfer,
    baseline,
    final,
    forgetting,
    forgetting_ratio,
    forward_transfer,
    intransigence,
    learning_curve_area,
    omega_all,
    omega_base,
    omega_new,
    pooled,
)
from fedcl.metrics.efficiency import (
    compute_efficiency,
    model_size_efficiency,
    sample_storage_efficiency,
)

__all__ = [
    "average_incremental",
    "backward_transfer",
    "balanced_accuracy",
    "baseline",
    "compute_efficiency",
    "final",
    "forgetting",
    "forgetting_ratio",
    "forward_transfer",
    "intransigence",
    "learning_curve_area",
    "macro_f1",
    "model_size_efficiency",
    "omega_all",
    "omega_base",
    "omega_new",
    "pooled",
    "sample_storage_efficiency",
    "trace_overlap",
]
