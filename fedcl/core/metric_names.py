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
]
METRICS: tuple[Metric, ...] = get_args(Metric)
NEED_REFERENCE: tuple[Metric, ...] = (
    "omega_base",
    "omega_all",
    "intransigence",
    "forgetting_ratio",
)
