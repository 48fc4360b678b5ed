import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import fedcl
from fedcl.models import MODELS
from fedcl.models.freezing import freeze

MODEL = {"kind": "mlp", "hidden": [50, 40], "batch_norm": True}


def trained_layers(patterns):
    module = MODELS.build(MODEL | {"freeze": patterns}).create((64,), 10)
    return {name.partition(".")[0] for name, p in module.named_parameters() if p.requires_grad}


def test_patterns_name_layers_and_later_ones_take_back():
    assert trained_layers("fc1") == {"fc1_norm", "fc2", "fc2_norm", "head"}
    assert trained_layers(["fc1*", "*_norm"]) == {"fc2", "head"}
    assert trained_layers(["*", "!head"]) == {"head"}


@pytest.mark.parametrize(
    ("patterns", "message"),
    [(["fc1", "haed"], "freeze.1: 'haed' matches no .* mean 'head'"), ("*", "no parameter")],
)
def test_patterns_that_cannot_be_meant_are_refused(patterns, message):
    with pytest.raises(fedcl.InputError, match=message):
        trained_layers(patterns)


def test_a_subclass_of_batch_norm_keeps_its_forward():
    class Doubled(nn.BatchNorm1d):
        def forward(self, x):
            return 2 * super().forward(x)

    module = nn.Sequential(Doubled(1, eps=3), nn.Linear(1, 1))
    freeze(module, ["0"])
    x = torch.tensor([[1.0], [5.0]])
    torch.testing.assert_close(module.train()[0](x), x)  # 2 (x - 0) / sqrt(1 + 3)


@pytest.mark.parametrize("cohort", [1, 2])
def test_frozen_weights_and_statistics_neither_change_nor_travel(tmp_path, cohort):
    start = MODELS.build(MODEL).build((64,), 10).state_dict()
    start["fc1_norm.running_mean"] += 0.25
    save_file(start, tmp_path / "w.safetensors")
    scenario = {
        "data": "digits",
        "clients": {"count": 2},
        "model": MODEL | {"weights": tmp_path / "w.safetensors", "freeze": "fc1*"},
        "schedule": {"rounds_per_task": 1},
    }
    result = fedcl.run(scenario, out=tmp_path / "run", cohort=cohort)
    end = load_file(tmp_path / "run" / "model.safetensors")
    same = {name for name in start if torch.equal(start[name], end[name])}
    assert same == {name for name in start if name.startswith("fc1")}
    values = 50 * 40 + 4 * 40 + 40 * 10 + 10
    assert 0 < result.summary["communication"]["up_bytes"] / 2 - 4 * values < 1000
