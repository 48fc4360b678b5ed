"""The model and the training that `fedcl init` writes for a user's data."""

from collections import Counter
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fedcl.data import Streams
    from fedcl.scenario import Scenario

_METHOD = """\
model: {model}
strategy: fedavg  # what is sent, and how it is merged. `fedcl list` shows the others
learner: finetune  # how a client avoids forgetting, such as {{kind: ewc, strength: 100}}
training: {{{training}}}
schedule: {{rounds_per_task: 20}}
"""
_SGD = "optimizer: sgd, lr: 0.1, batch_size: 32, epochs: 1"
_ADAM = "optimizer: adam, lr: 0.003, batch_size: 32"
_ADAM_ON_MANY = "optimizer: adam, lr: 0.001, batch_size: 256"
_MANY_ROWS = 50_000
_LONG_WINDOW = 16

FOR_DIGITS = _METHOD.format(model="{kind: mlp, hidden: [100]}", training=_SGD)


class Recipe(NamedTuple):
    """Lines of a scenario, and what the user is told of them."""

    text: str
    remarks: list[str]


def recipe_for(scenario: "Scenario", streams: "Streams") -> Recipe:
    """The model, the method and the training for this data."""
    chosen = scenario.data.model_dump(mode="json")
    remarks = []
    training = _SGD
    if chosen["target"] or chosen["window"]:
        training = _ADAM if int(streams.roster.sizes.sum()) < _MANY_ROWS else _ADAM_ON_MANY
        # A forecast is tested on a later period, which a close fit to the earlier one misses.
        training += ", weight_decay: 0.003" if chosen["horizon"] else ""
    if rare := _rare_label(streams):
        training += ", class_weights: balanced"
        remarks.append(f"training: balanced class weights, because the label {rare!r:.40} is rare")
    model = "{kind: mlp, hidden: [64, 64]}  # or module:name for your own"
    if (chosen["window"] or 0) >= _LONG_WINDOW:
        model = "conv1d  # or mlp, or module:name for your own"
    model = model if streams.catalog.outputs else "made"
    return Recipe(_METHOD.format(model=model, training=training), remarks)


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
