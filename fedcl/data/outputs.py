"""Which model output stands for each label of each task, under each setting."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from fedcl.data.catalog import Indices, Setting, Task


@dataclass(frozen=True)
class Outputs:
    """The model's outputs: which ones each task uses, and which label each stands for."""

    tasks: tuple[Task, ...]
    names: tuple[str, ...]
    targets: Indices
    """[tasks, labels]: the output for each label of each task."""


def lay_out(
    classes: Sequence[tuple[int, ...]], label_names: tuple[str, ...], setting: Setting
) -> Outputs:
    """`classes` holds each task's labels. A task's outputs never depend on the tasks after it."""
    if setting == "class":
        # Labels that no task uses still have outputs, so the model survives added tasks.
        used = list(classes)
        names = label_names
    elif setting == "task":
        starts = accumulate(map(len, classes), initial=0)
        used = [
            tuple(range(at, at + len(labels))) for labels, at in zip(classes, starts, strict=False)
        ]
        names = tuple(label_names[label] for labels in classes for label in labels)
    else:
        used = [tuple(range(len(labels))) for labels in classes]
        names = tuple(
            "/".join(dict.fromkeys(label_names[labels[i]] for labels in classes if i < len(labels)))
            for i in range(max(map(len, classes)))
        )
    targets = np.zeros((len(classes), max(len(label_names), 1)), dtype=np.int64)
    for task, (labels, outputs) in enumerate(zip(classes, used, strict=True)):
        targets[task, list(labels)] = outputs
    tasks = tuple(Task(task, tuple(sorted(outputs))) for task, outputs in enumerate(used))
    return Outputs(tasks, names, targets)
