"""Adds up the clients' tallies of the final evaluation into each model's confusion and baseline."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from fedcl.client.messages import Tally
from fedcl.data import Catalog
from fedcl.results.summary import Classified


def add_up(tallies: Sequence[Tally], clients: int, catalog: Catalog) -> Classified:
    """The total of one model's tallies, which come from this many clients with rows."""
    cells: Counter[tuple[int, int]] = Counter()
    shares: defaultdict[int, float] = defaultdict(float)
    for tally in tallies:
        for label, predicted, rows in tally.confusion:
            cells[label, predicted] += rows
        for label, share in tally.shares:
            shares[label] += share

    # In the `task` setting a label has an output in each of its tasks, and they are one class.
    names = catalog.output_names
    named: Counter[tuple[str, str | None]] = Counter()
    for (label, predicted), rows in sorted(cells.items()):
        named[names[label], names[predicted] if predicted >= 0 else None] += rows

    # The global model's baseline gives one answer to all rows, or one for each task if it is told.
    by_task = catalog.setting == "task"
    choices = [task.outputs for task in catalog.tasks] if by_task else [tuple(shares)]
    best = [max((shares[label] for label in labels), default=0.0) for labels in choices]
    baseline = math.fsum([*best, *(tally.own_baselines for tally in tallies)]) / clients
    return {
        "confusion": [(label, predicted, rows) for (label, predicted), rows in named.items()],
        # Rounded, because the last bits depend on which clients were tallied together.
        "baseline": round(baseline, 12),
    }
