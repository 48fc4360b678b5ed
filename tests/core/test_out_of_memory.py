import numpy as np
import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.core.out_of_memory import explaining_out_of_memory
from fedcl.inference.predictor import Predictor
from fedcl.models.failures import blaming_the_model

TOO_MANY = 1 << 58
"""More values than any machine has addresses for."""


@pytest.mark.parametrize("empty", [torch.empty, np.empty])
def test_the_hosts_memory_is_named_and_the_model_is_not_blamed(empty):
    refused = pytest.raises(fedcl.RunError, match="this machine has run out of memory")
    with refused, explaining_out_of_memory(), blaming_the_model(torch.ones(1)):
        empty(TOO_MANY)


def test_another_error_stays_what_it_is():
    with pytest.raises(RuntimeError, match="must match") as raised, explaining_out_of_memory():
        torch.ones(2) + torch.ones(3)
    assert raised.type is RuntimeError


def test_predict_names_the_cure(tmp_path, monkeypatch, capsys):
    table = tmp_path / "rows.csv"
    table.write_text("size,label\n" + "".join(f"{n % 7}.5,{'ab'[n % 2]}\n" for n in range(60)))
    scenario = {
        "data": {"kind": "files", "path": str(table), "label": "label"},
        "clients": {"count": 2},
        "schedule": {"rounds_per_task": 1},
    }
    result = fedcl.run(scenario, tmp_path / "run", device="cpu")
    monkeypatch.setattr(Predictor, "forward", lambda *_: torch.empty(TOO_MANY))
    with pytest.raises(fedcl.RunError, match="fewer rows"):
        result.model().predict(table)
    assert main(["predict", str(result.path), str(table)]) == 1
    assert "run out of memory" in capsys.readouterr().err
