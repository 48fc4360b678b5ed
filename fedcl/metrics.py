"""The metrics of a run's summary, as plain functions of scores, counts and sizes."""

from fedcl.core.overlap import trace_overlap
from fedcl.results.confusion import balanced_accuracy, macro_f1
from fedcl.results.efficiency import (
    compute_efficiency,
    model_size_efficiency,
    sample_storage_efficiency,
)
from fedcl.results.metrics import (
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
