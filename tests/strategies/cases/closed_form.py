"""The needs of the heads that are worked out from sums."""

from fedcl.testing import Contract

LEARNING = {"tasks.order": [[0, 1]] * 3, "evaluation.also": [], "model.hidden": [100]}

CASES = {
    kind: Contract(strategy={"kind": kind, **options}, learning=LEARNING)
    for kind, options in {"fedncm": {}, "fed3r": {}, "ranpac": {"projection": 41}}.items()
}
CASES["ccvr"] = Contract(strategy={"kind": "ccvr", "steps": 3}, off={"strategy.steps": 0})
CASES["mean-replay"] = Contract(
    strategy="mean-replay",
    overrides={"tasks.setting": "class", "tasks.order": [[0, 1]] * 3},
)
