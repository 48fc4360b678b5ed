"""The model and the training that `fedcl init` writes for a user's data.

They follow from its size and shape alone. The constants were chosen on the validation rows of some
forty public tables, and `benchmarks/first_run.py` measures what they give.
"""

import math
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from fedcl.data import Streams

FOR_DIGITS = """\
model: {kind: mlp, hidden: [100]}
strategy: fedavg  # what is sent, and how it is merged. `fedcl list` shows the others
learner: finetune  # how a client avoids forgetting, such as {kind: ewc, strength: 100}
training: {optimizer: sgd, lr: 0.1, batch_size: 32, epochs: 1}
schedule: {rounds_per_task: 20}
"""

_STEPS = 10
"""In each round. With many more, unlike clients drift apart between two merges."""
_MOST_PER_ROUND = 32
_MOST_BINNED_COLUMNS = 100
_LONG_WINDOW = 16
_LARGEST_MAP = 8
"""Convolutions are added until an image's sides are no longer than this."""


class Recipe(NamedTuple):
    """Lines of a scenario, and what the user is told of them."""

    text: str
    remarks: list[str]


@dataclass(frozen=True)
class _Size:
    rows: int
    tasks: int
    clients: int
    """Those that train in one round."""


class _Learning(NamedTuple):
    model: str
    optimizer: dict[str, Any]
    rows_per_step: int
    """Over all of a round's clients."""
    rounds: int
    """For the rows of all tasks at once."""


def recipe_for(streams: "Streams", clients: int, rounds: int) -> Recipe:
    """The recipe for so many `clients`, with at least so many `rounds` in the whole run."""
    size = _Size(
        rows=int(streams.roster.sizes.sum()),
        tasks=len(streams.catalog.tasks),
        clients=min(clients, _MOST_PER_ROUND),
    )
    learning = _learning(streams, size)
    # Each task's rounds also revisit the earlier rows, so later tasks need fewer.
    rounds_per_task = max(learning.rounds / math.sqrt(size.tasks), rounds / size.tasks, 3)
    training = learning.optimizer | {
        "lr_schedule": "{kind: cosine, warmup: 0.05}",
        "clip_norm": "1  # so that no outlier can blow training up",
        "optimizer_state": "run",
        "batch_size": max(8, learning.rows_per_step // size.clients),
        "steps": f"{_STEPS}  # in each round",
    }
    remarks = []
    if rare := _rare_label(streams):
        training["# class_weights"] = "balanced  # finds more of a rare label, and costs accuracy"
        remarks.append(
            f"training: the label {rare!r:.40} is rare. If finding it matters more than accuracy, "
            "set training.class_weights: balanced."
        )
    learner = "finetune  # how a client avoids forgetting, once it has several tasks"
    if streams.catalog.record["agreement"]["tasks"][0]["name"]:
        learner = "cumulative  # each client also trains on its earlier rows. Or replay, ewc"
    lines = [
        f"model: {learning.model}  # or module:name for your own",
        "strategy: fedavg  # what is sent, and how it is merged. `fedcl list` shows the others",
        f"learner: {learner}",
        "training:",
        *(f"  {key}: {value}" for key, value in training.items()),
        f"schedule: {{rounds_per_task: {math.ceil(rounds_per_task)}}}",
    ]
    if clients > _MOST_PER_ROUND:
        lines.append(f"clients: {{sampling: {{per_round: {_MOST_PER_ROUND}}}}}")
    return Recipe("\n".join(lines) + "\n", remarks)


def _learning(streams: "Streams", size: _Size) -> _Learning:
    shape = streams.catalog.input_shape
    targets = streams.catalog.targets
    adamw = {"optimizer": "adamw", "lr": 0.003}
    if not streams.catalog.outputs:
        return _Learning("made", adamw, 320, _grown(size.rows, 40, 150))
    if len(shape) == 3:
        convolutions = max(1, math.ceil(math.log2(min(shape[1:]) / _LARGEST_MAP)))
        channels = [min(16 << number, 64) for number in range(convolutions)]
        model = f"{{kind: cnn, channels: {channels}, kernel: 3}}"
        return _Learning(model, adamw, 80, _grown(size.rows, 30, 150))
    if len(shape) == 2 and shape[1] >= _LONG_WINDOW and not (targets and targets["forecast"]):
        return _Learning("conv1d", adamw, 320, _grown(size.rows, 30, 100))
    return _for_a_table(streams, size)


def _for_a_table(streams: "Streams", size: _Size) -> _Learning:
    agreed = streams.catalog.record["agreement"]
    numbers = len(agreed["features"]) - len(agreed["categories"])
    detail = _grown(size.rows, 4, 10) / 10 if 0 < numbers <= _MOST_BINNED_COLUMNS else 0
    width = 64 if size.rows < 10_000 else 128
    model = f"{{kind: tabular, hidden: [{width}, {width}], detail: {detail:g}}}"
    optimizer: dict[str, Any] = {
        "optimizer": "sgd",
        "lr": 0.2,
        "momentum": 0.9,
        "weight_decay": f"{3 / size.rows:.2g}  # the fewer the rows, the more it takes",
    }
    if len(streams.catalog.input_shape) > 1:
        # The rows of a window are so alike that no single rate of SGD suits them.
        optimizer = {"optimizer": "adamw", "lr": 0.003, "weight_decay": 0.3}
    return _Learning(model, optimizer, _grown(size.rows, 320, 960), _grown(size.rows, 20, 120))


def _grown(rows: int, least: int, most: int) -> int:
    """`least` for up to 500 rows, `most` from 50,000 on, and geometrically in between."""
    share = min(max(math.log(rows / 500, 100), 0), 1)
    return round(least * math.pow(most / least, share))


def _rare_label(streams: "Streams") -> str | None:
    """The rarest label, if it has under a fifth of an even share of the training rows."""
    rows: Counter[str] = Counter()
    for client in streams.describe()["clients"]:
        for task in client["tasks"]:
            rows.update(task["classes"])
    if len(rows) < 2:
        return None
    label, fewest = rows.most_common()[-1]
    return label if 5 * fewest * len(rows) < rows.total() else None
