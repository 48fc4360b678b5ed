"""How deep pixels are stored does not change what is learned from them."""

import json

import numpy as np
import pytest
from PIL import Image

import fedcl


def test_a_signal_below_one_step_of_8_bits_is_learned_and_predicted(tmp_path):
    for row in range(20):
        (folder := tmp_path / "frames" / ("cold", "warm")[row % 2]).mkdir(
            parents=True, exist_ok=True
        )
        counts = np.full((4, 4), 257 * 30 + row + 100 * (row % 2), np.uint16)
        Image.fromarray(counts).save(folder / f"{row}.png")
    data = {"kind": "files", "path": str(tmp_path / "frames")}
    result = fedcl.run({"data": data, "model": "linear", "clients": {"count": 2}}, tmp_path / "run")
    assert result.metrics["final"] == 1
    for name in ("cold", "warm"):
        assert result.model().predict(tmp_path / "frames" / name) == [name] * 10


def test_a_constant_target_beside_bytes_is_only_centred(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 1, 2, 2), np.uint8)
    np.savez(tmp_path / "rows", x=pixels, level=np.full(20, 3.0), size=np.arange(20.0))
    data = {"kind": "files", "path": str(tmp_path / "rows.npz"), "target": ["level", "size"]}
    result = fedcl.run({"data": data, "model": "linear", "clients": {"count": 2}}, tmp_path / "run")
    targets = json.loads((result.path / "data.json").read_text())["targets"]
    assert (targets["mean"][0], targets["std"][0]) == pytest.approx((3, 1))
