"""Blurry tasks (Aljundi et al. 2019): some training rows come in a task other than their class's.

Rows move between the tasks of one client, after they have been dealt. So the partition, the
validation rows and the test rows are those of the same scenario without blur.
"""

from dataclasses import replace

import numpy as np

from fedcl.data.catalog import Indices, Setting
from fedcl.data.cuts import hold_back_by_lot, ranks, runs
from fedcl.data.examples import Mask
from fedcl.data.holdings import Holdings, Shares
from fedcl.data.outputs import Outputs


def blur_rows(
    holdings: dict[int, Holdings], holds: Mask, labels: Indices, share: float
) -> dict[int, Holdings]:
    """Moves that share of a client's training rows in each task to its other tasks, evenly.

    `holds[client, task]` says whether a client has a task.
    """
    clients = len(holds)
    counts = holds.sum(1)
    held_tasks = np.argsort(~holds, axis=1, kind="stable")
    places = holds.cumsum(1) - 1
    moves = []
    for task, held in holdings.items():
        rows = held["train"].rows
        owners = runs(held["train"].sizes)
        # A client's rows are in random order already, and owe nothing to other clients'.
        order = np.lexsort((labels[rows], owners))
        rows = rows[order]
        owners = owners[order]
        leaves = hold_back_by_lot(owners, labels[rows], share, order, np.zeros(clients, np.int64))
        leaves &= counts[owners] > 1
        movers = owners[leaves]
        tasks = np.full(len(rows), task)
        ahead = 1 + (ranks(movers) + movers) % (counts[movers] - 1)
        tasks[leaves] = held_tasks[movers, (places[movers, task] + ahead) % counts[movers]]
        moves.append(np.stack([rows, owners, tasks])[:, np.argsort(order)])
    rows, owners, tasks = np.hstack(moves)
    return {
        task: held | {"train": Shares.of(rows[tasks == task], owners[tasks == task], clients)}
        for task, held in holdings.items()
    }


def blur_outputs(outputs: Outputs, dealt: list[int], setting: Setting) -> Outputs:
    """A label keeps its output in every task. In the `class` setting, a task then uses the outputs
    of all the `dealt` tasks."""
    targets = np.tile(outputs.targets.max(0), (len(outputs.tasks), 1))
    tasks = outputs.tasks
    if setting == "class":
        used = {output for task in dealt for output in tasks[task].outputs}
        tasks = tuple(
            replace(entry, outputs=tuple(sorted({*entry.outputs, *used}))) for entry in tasks
        )
    return replace(outputs, tasks=tasks, targets=targets)
