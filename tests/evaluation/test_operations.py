"""Operations are counted for each kind of layer, and for each kind of target."""

import numpy as np
import pytest

import fedcl

NETS = """\
from torch import nn

class Recurrent(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.first, self.lstm = nn.Linear(4, 4), nn.LSTM(4, outputs, batch_first=True)

    def forward(self, x):
        return self.lstm(self.first(x))[0][:, -1]

class Attending(nn.Module):
    def __init__(self, input_shape, outputs):
        super().__init__()
        self.first = nn.Linear(4, 4)

    def forward(self, x):
        h = self.first(x)[:, None]
        return nn.functional.scaled_dot_product_attention(h, h, h)[:, 0, -1, :2]
"""
FIRST = 2 * 2 * 5 * 4 * 4
"""Five steps through the first layer, and its weight's gradient. The inputs need none."""


def operations_of_a_row(folder, data, model):
    scenario = {
        "data": {"kind": "files", **data},
        "clients": {"count": 1},
        "model": model,
        "training": {"batch_size": "full"},
        "schedule": {"rounds_per_task": 1},
        "evaluation": {"metrics": ["compute_efficiency"]},
        "base": str(folder),
    }
    result = fedcl.run(scenario, folder / "run", device="cpu")
    used, rows = result.table("resources").iloc[-1], result.table("holdings").rows.sum()
    assert used.operations == used.pass_operations
    return used.operations / rows


@pytest.mark.parametrize(
    ("net", "expected"),
    [
        # Four gates of two units. Each product has two gradients, but the first state needs none.
        ("Recurrent", FIRST + 3 * 2 * 5 * 8 * (4 + 2) - 2 * 8 * 2),
        # Queries times keys, and shares times values, each with two gradients.
        ("Attending", FIRST + 3 * 2 * 2 * 5 * 5 * 4),
    ],
)
def test_fused_layers_are_counted(tmp_path, net, expected):
    x = np.random.default_rng(0).normal(size=(40, 5, 4)).astype("f4")
    np.savez(tmp_path / "rows.npz", x=x, y=np.arange(40) % 2)
    (tmp_path / "fused.py").write_text(NETS)
    assert operations_of_a_row(tmp_path, {"path": "rows.npz"}, f"fused:{net}") == expected


def test_several_targets_are_counted(tmp_path):
    rows = np.random.default_rng(0).normal(size=(40, 5))
    np.savetxt(tmp_path / "rows.csv", rows, "%.3f", ",", header="a,b,c,u,v", comments="")
    data = {"path": "rows.csv", "target": ["u", "v"]}
    assert operations_of_a_row(tmp_path, data, "linear") == 2 * 2 * 3 * 2
