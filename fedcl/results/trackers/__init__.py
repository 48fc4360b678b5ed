"""TensorBoard and MLflow, as a scenario's `logging` asks for them."""

from fedcl.results.trackers.tracking import check_trackers, tracked

__all__ = ["check_trackers", "tracked"]
