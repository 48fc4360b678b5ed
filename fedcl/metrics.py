"""The metrics of a run's summary, as plain functions of one client's figures."""

from fedcl.core.overlap import trace_overlap
from fedcl.results.efficiency import (
    compute_efficiency,
    model_size_efficiency,
    sample_storage_efficiency,
)
from fedcl.results.metrics import (
    backward_transfer,
    final,
    forgetting,
    forgetting_ratio,
    forward_transfer,
    intransigence,
    learning_curve_area,
    omega_all,
    omega_base,
    omega_new,
)

__all__ = [
    "backward_transfer",
    "compute_efficiency",
    "final",
    "forgetting",
    "forgetting_ratio",
    "forward_transfer",
    "intransigence",
    "learning_curve_area",
    "model_size_efficiency",
    "omega_all",
    "omega_base",
    "omega_new",
    "sample_storage_efficiency",
    "trace_overlap",
]
