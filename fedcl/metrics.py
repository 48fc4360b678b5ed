"""The metrics of a run's summary, as plain functions of one client's matrix of scores."""

from fedcl.results.metrics import backward_transfer, final, forgetting, forward_transfer

__all__ = ["backward_transfer", "final", "forgetting", "forward_transfer"]
