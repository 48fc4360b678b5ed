"""An exported model gives `predict`'s answers where there is no fedcl."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.inference import export
from tests.inference.conftest import BY_MONTH, train, visits

WITHOUT_FEDCL = """
import json, os, sys
assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"  # which importing fedcl has set in the parent
sys.modules["fedcl"] = sys.modules["torch"] = None
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
metadata = session.get_modelmeta().custom_metadata_map
rows = json.load(sys.stdin)
x = np.array([[row[name] for name in json.loads(metadata["columns"])] for row in rows], np.float32)
name = session.get_inputs()[0].name
outputs = np.vstack([session.run(None, {name: part})[0] for part in (x[:1], x[1:])])
print(json.dumps({"outputs": outputs.tolist(), **metadata}))
"""
BRANCHING = """
from torch import nn

class Net(nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(input_shape[0], outputs)

    def forward(self, x):
        return super().forward(x if x.abs().max() < 50 else x / 2)
"""


def exported(result, out, *options):
    assert main(["export", str(result.path), "--out", str(out), *options]) == 0
    return out


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedavg", "fedcurv", "fedweit", "ranpac"])
def test_onnx_runtime_gives_the_answers_of_predict(tmp_path, method):
    data = BY_MONTH | {"missing_values": [-999]}
    result = train(tmp_path, visits(), data, method=method)
    table = visits(1, 50).assign(site="b", month="m1")
    table.loc[3, "pulse"] = np.nan
    table.loc[4, "cost"] = -999
    table.to_csv(tmp_path / "new.csv", index=False)
    command = ["predict", str(result.path), str(tmp_path / "new.csv"), "--probabilities"]
    assert main([*command, "--out", str(tmp_path / "said.csv")]) == 0
    said = pd.read_csv(tmp_path / "said.csv")
    file = exported(
        result, tmp_path / "m.onnx", *["--client=b", "--task=m1"] * (method == "fedweit")
    )
    rows = pd.get_dummies(table, columns=["ward"], prefix_sep="=").to_dict("records")
    printed = subprocess.run(
        [sys.executable, "-I", "-c", WITHOUT_FEDCL, file],
        input=json.dumps(rows),
        capture_output=True,
        text=True,
        check=True,
    )
    found = json.loads(printed.stdout)
    labels = json.loads(found["labels"])
    probabilities = pd.DataFrame(torch.tensor(found["outputs"]).softmax(1).numpy(), columns=labels)
    by_label = probabilities.T.groupby(level=0).sum().T
    for label in "yn":
        np.testing.assert_allclose(by_label[label], said[f"probability of {label}"], atol=1e-5)
    assert {found["version"]} == set(said["model_version"])
    assert b"fedcl/inference" not in file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".onnx", ".pt2"])
@pytest.mark.parametrize("kind", ["windows", "images"])
def test_windows_and_images_are_passed_as_to_the_model(tmp_path, kind, suffix):
    if kind == "windows":
        table = pd.DataFrame({"level": 50 + 9 * np.sin(np.arange(80))})
        data = {"target": "level", "window": 3, "horizon": 1}
        result = train(tmp_path, table, data, clients={"count": 1})
        x = 40 + 20 * torch.rand(5, 1, 3)
    else:
        settings = {"data": "digits", "model": "cnn", "schedule": {"rounds_per_task": 1}}
        result = fedcl.run(fedcl.load_scenario(settings), tmp_path / "run", device="cpu")
        x = torch.rand(5, 1, 8, 8)
    file = exported(result, tmp_path / f"model{suffix}")
    if suffix == ".onnx":
        import onnxruntime

        found = torch.from_numpy(
            onnxruntime.InferenceSession(file).run(None, {"inputs": x.numpy()})[0]
        )
    else:
        metadata = {"version": ""}
        found = torch.export.load(file, extra_files=metadata).module()(x)
        assert metadata["version"] == result.model().version
    torch.testing.assert_close(found, result.model()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_a_model_that_branches_on_its_input_is_refused(tmp_path, capsys):
    (tmp_path / "branching.py").write_text(BRANCHING)
    result = train(tmp_path, visits(), BY_MONTH, model="branching:Net", base=str(tmp_path))
    assert main(["export", str(result.path), "--out", str(tmp_path / "model.onnx")]) == 2
    assert "depends on the values of its input" in capsys.readouterr().err
    assert not list(tmp_path.glob("*model.onnx*"))


@pytest.mark.slow
def test_a_file_that_answers_otherwise_is_never_written(triage, tmp_path, monkeypatch, capsys):
    def forgets_to_fill(program, metadata):
        return b"wrong", lambda x: program.module()(x.nan_to_num())

    monkeypatch.setitem(export._FORMATS, ".pt2", forgets_to_fill)
    (tmp_path / "model.pt2").write_bytes(b"earlier")
    assert main(["export", str(triage.path), "--out", str(tmp_path / "model.pt2")]) == 2
    assert "would differ" in capsys.readouterr().err
    assert (tmp_path / "model.pt2").read_bytes() == b"earlier"


def test_an_unknown_format_is_refused(triage, tmp_path, capsys):
    assert main(["export", str(triage.path), "--out", str(tmp_path / "model.pkl")]) == 2
    assert ".onnx" in capsys.readouterr().err
