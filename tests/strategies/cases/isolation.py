"""The needs of the learners that isolate parameters."""

from fedcl.testing import Contract

WIDE = {"model.hidden": [32]}

CASES = {
    "hat": Contract(learner="hat", overrides=WIDE),
    "packnet": Contract(learner={"kind": "packnet", "fraction": 0.5, "retraining_steps": 2}),
    "pathnet": Contract(learner={"kind": "pathnet", "modules": 4, "active": 2}, overrides=WIDE),
    "sharpening": Contract(learner="sharpening", off={"learner.factor": 0}),
    "expert-gate": Contract(learner={"kind": "expert-gate", "code": 4, "steps": 2}),
    "lora": Contract(learner={"kind": "lora", "rank": 2, "alpha": 4}),
}
