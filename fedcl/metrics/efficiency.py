"""Metrics of what one client's learning costs, from 0 to 1 (Diaz-Rodriguez et al. 2018).

1 is best. Each sequence has a value for each task, and None where it was not measured. A new metric
of this kind is called from `fedcl.results.client_metrics.ResourceTable`.
"""

from fedcl.metrics.continual import PerTask, mean


def model_size_efficiency(sizes: PerTask) -> float | None:
    """The mean over tasks of the model's first size over its size after that task.

    >>> model_size_efficiency([100, 200])
    0.75
    """
    known = [size for size in sizes if size]
    return _at_most_one(mean(known[0] / size for size in known))


def sample_storage_efficiency(stored: PerTask, total: float) -> float | None:
    """1 less the mean share of all the data, of the size `total`, that is stored after a task.

    >>> sample_storage_efficiency([0, 50], total=100)
    0.75
    """
    kept = mean(stored)
    return 1 - min(1.0, kept / total) if kept is not None and total else None


def compute_efficiency(one_pass: PerTask, spent: PerTask, epsilon: float = 1.0) -> float | None:
    """The mean over tasks of the operations of `epsilon` passes over it, over those spent on it.

    >>> compute_efficiency([10, 10], spent=[20, 40])
    0.375
    """
    pairs = zip(one_pass, spent, strict=True)
    return _at_most_one(mean(epsilon * once / total for once, total in pairs if once and total))


def _at_most_one(value: float | None) -> float | None:
    return None if value is None else min(1.0, value)
