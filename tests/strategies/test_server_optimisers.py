"""SCAFFOLD under any client optimiser, and settled tensors under any server optimiser."""

from pathlib import Path
from statistics import fmean

import pytest

from fedcl import load_scenario
from fedcl.testing import Contract
from fedcl.testing.federation import Federation

MOMENTUM = Path(__file__).parents[2] / "examples" / "own-strategy"


def test_scaffold_under_adam_is_level_with_fedavg_on_iid_digits():
    def accuracy(strategy):
        scenario = {
            "data": "digits",
            "clients": {"count": 4, "partition": "iid"},
            "strategy": strategy,
            "training": {"optimizer": "adam", "lr": 0.003},
            "schedule": {"rounds_per_task": 10},
            "evaluation": {"every": "end"},
        }
        return fmean(Federation(load_scenario(scenario)).play().scores())

    fedavg = accuracy("fedavg")
    assert fedavg > 0.85
    assert accuracy("scaffold") == pytest.approx(fedavg, abs=0.03)


@pytest.mark.parametrize(
    "strategy",
    [
        "flower:FedAdam",
        {"kind": "flower:FedAvgM", "server_momentum": 0.9},
        {"kind": "scaffold", "server_lr": 0.7},
        "momentum:ServerMomentum",
    ],
    ids=["FedAdam", "FedAvgM", "scaffold", "own"],
)
def test_a_settled_base_stays_as_the_first_task_left_it(strategy):
    lora = {"kind": "lora", "rank": 2}
    run = Federation(Contract(learner=lora, strategy=strategy, base=MOMENTUM).scenario()).play(2)
    first = run.weights
    last = run.play().weights
    assert not first["fc1.weight"].equal(run.resolved.layout.initial()["fc1.weight"])
    assert all(last[name].equal(first[name]) for name in ("fc1.weight", "fc1.bias"))
    assert not last["lora_b/fc1.weight"].equal(first["lora_b/fc1.weight"])
