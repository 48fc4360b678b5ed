"""Arrays, image folders and data sets from the user's code."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

from fedcl.core.errors import InputError
from fedcl.data.own import arrays, content

ONE = {"columns": {}, "sections": {"clients": {"count": 1}}}


@pytest.fixture
def map_inputs(monkeypatch, tmp_path):
    def map_inputs():
        monkeypatch.setenv("FEDCL_DATA", str(tmp_path))
        for module in (arrays, content):
            monkeypatch.setattr(module, "is_large", lambda size: size > 10_000)

    return map_inputs


def test_an_npz_equals_the_same_table(frame, read, everything, tmp_path):
    frame.loc[3, "pressure"] = np.nan
    named = {name: frame[name].to_numpy(str) for name in ("site", "state")}
    x = frame[["pressure", "serial"]].to_numpy().astype(">f8")
    np.savez(tmp_path / "t.npz", x=x, date=frame.date.to_numpy("datetime64[D]"), **named)
    assert everything(read(None, "t.npz")) == everything(read(frame, ignore="machine"))


def test_large_whole_numbers_keep_their_spread(read, delivered, tmp_path):
    x = (1_700_000_000 + np.arange(50)).astype(np.int32)  # float32 holds every 128th of these
    np.savez(tmp_path / "t.npz", x=x, y=np.arange(50) % 2)
    inputs, _ = delivered(read(None, "t.npz", **ONE), 0)
    assert inputs.std() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_mapped_arrays_equal_loaded_ones(read, everything, tmp_path, map_inputs, save):
    for name in ("a", "b", "test"):
        x = np.random.default_rng(name == "test").integers(256, size=(60, 8, 8, 3), dtype=np.uint8)
        save(tmp_path / f"{name}.npz", x=np.asfortranarray(x), y=np.arange(60) % 3)
    options = ONE | {"test_path": str(tmp_path / "test.npz")}
    loaded = read(None, "a.npz", **options)
    map_inputs()
    assert loaded.catalog.input_shape == (3, 8, 8)
    assert everything(read(None, "b.npz", **options)) == everything(loaded)


@pytest.mark.slow
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_array_is_not_loaded(read, tmp_path, map_inputs, save):
    map_inputs()
    read("x,y\n" + "1,0\n2,1\n" * 5, **ONE)  # the imports
    x = np.zeros((1000, 10_000), np.float32)
    save(tmp_path / "t.npz", x=x, y=np.arange(1000) % 2)
    tracemalloc.start()
    try:
        read(None, "t.npz", **ONE)
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("saved", "cause"),
    [
        ({"x": np.ones((4, 2)), "y": np.array([{}, 1, 2, 3], object)}, "only pickle could read"),
        ({"images": np.ones((4, 2))}, "no array 'x'"),
        ({"x": np.ones((4, 2)), "y": np.arange(3)}, "one value for each of 4 rows"),
        ({"x": np.full((4, 2), 3), "target": np.arange(4)}, "to be predicted.*target"),
        ({"x": np.array([[1], [np.inf]]), "y": np.arange(2)}, "index 1: inf"),
        ({"x": np.ones((50, 2)), "y": np.arange(50) / 7}, "must name a class"),
    ],
)
def test_an_unusable_npz_is_refused(read, tmp_path, saved, cause):
    np.savez(tmp_path / "t.npz", **saved)
    with pytest.raises(InputError, match=cause):
        read(None, "t.npz", **ONE)


def _paint(folder, colour, count=5, size=(6, 4), mode="RGB"):
    folder.mkdir(parents=True, exist_ok=True)
    for at in range(count):
        Image.new(mode, size, colour).save(folder / f"{mode[:2].strip(';')}{size[0]}-{at}.PNG")


def test_an_untidy_image_folder_gives_its_colours(read, delivered, tmp_path, caplog):
    root = tmp_path / "images"
    _paint(root / "red", (255, 0, 0), 9)
    _paint(root / "red", (255, 0, 0, 255), 1, (30, 31), "RGBA")
    _paint(root / "grey", 51, 4, mode="L")
    _paint(root / "grey", 51 * 257, 1, mode="I;16")
    _paint(root / ".ipynb_checkpoints", (0, 0, 0))
    _paint(root, (0, 0, 0), 1)
    for stray in ("red/Thumbs.db", "red/._RG6-0.PNG", "README.txt"):
        (root / stray).write_text("stray")
    streams = read(None, "images", standardize=False, **ONE)
    assert (streams.catalog.output_names, streams.catalog.input_shape) == (
        ("grey", "red"),
        (3, 4, 6),
    )
    x, y = delivered(streams, 0)
    assert len(y) == 12
    assert x.mean((2, 3)) == pytest.approx(np.array([[0.2] * 3, [1, 0, 0]])[y], abs=1e-6)
    assert "3 files are left out" in caplog.text
    (root / "red" / "cut.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(InputError, match=r"cut\.jpg cannot be read as an image"):
        read(None, "images", **ONE)


def test_folders_are_columns(read, tmp_path):
    for split, count in (("train", 3), ("test", 1)):
        for site in "AB":
            for shade in (0, 9):
                _paint(tmp_path / "images" / split / site / str(shade), shade, count, mode="L")
    with pytest.raises(InputError, match="which folder names its class"):
        read(None, "images", columns={})
    [a, b] = read(None, "images", columns={"client": "folder1"}).describe()["clients"]
    assert (a["id"], b["id"], b["tasks"][0]["test"]) == ("A", "B", 2)
    assert a["tasks"][0]["classes"] == {"0": 3, "9": 3}


OWN = """
import torch
from types import SimpleNamespace
from torch.utils.data import TensorDataset

def tensors():
    make = lambda rows: TensorDataset(torch.rand(rows, 1, 2, 2), torch.arange(rows) % 2)
    return make(12), make(4)

class Rows(list):
    features = {"label": SimpleNamespace(names=["cat", "dog"])}

def rows():
    return Rows({"size": at / 2, "home": "AB"[at % 2], "label": at // 10} for at in range(20))

def broken():
    return 1 / 0
"""


def test_a_function_may_give_the_data(read, everything, tmp_path):
    (tmp_path / "mine.py").write_text(OWN)
    streams = read(None, "mine:tensors", **ONE)
    [held] = streams.describe()["clients"][0]["tasks"]
    assert (held["train"], held["test"], streams.catalog.input_shape) == (12, 4, (1, 2, 2))
    assert everything(read(None, "mine:tensors", **ONE)) == everything(streams)
    named = read(None, "mine:rows", columns={"client": "home"})
    assert (named.roster.names, named.catalog.output_names) == (("A", "B"), ("cat", "dog"))
    with pytest.raises(InputError, match="mine:broken gives no usable data set: ZeroDivisionError"):
        read(None, "mine:broken", **ONE)


def test_a_function_may_be_the_kind(tmp_path):
    from fedcl.runner.simulation import describe
    from fedcl.scenario import load_scenario

    (tmp_path / "mine.py").write_text(OWN)
    (tmp_path / "s.yaml").write_text("data: mine:tensors\nclients: {count: 2}")
    found = describe(load_scenario(tmp_path / "s.yaml"))
    assert [client["tasks"][0]["train"] for client in found["clients"]] == [6, 6]
