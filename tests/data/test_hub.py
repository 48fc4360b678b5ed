"""Tiny-ImageNet and FEMNIST, from small local files that the hub's own library writes."""

import numpy as np
import pytest
import torch
from datasets import ClassLabel, Dataset, Features, Image, Value
from PIL.Image import fromarray
from pyarrow import parquet

import fedcl
from fedcl.data.sources.hub import Femnist, TinyImageNet
from fedcl.executor import prepare


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDCL_DATA", str(tmp_path))
    return tmp_path


def write(path, pictures, label, labels, **texts):
    features = {"image": Image(), label: ClassLabel(names=["a", "b", "c"])}
    features |= dict.fromkeys(texts, Value("string"))
    columns = {"image": [fromarray(own) for own in pictures], label: labels, **texts}
    path.parent.mkdir(exist_ok=True)
    Dataset.from_dict(columns, Features(features)).to_parquet(path)


def test_tiny_imagenet_is_tested_on_its_validation_rows_and_its_grey_pictures_get_colours(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 64, 64, 3), np.uint8)
    train, test = (folder / "tiny-imagenet" / name for name in TinyImageNet.files)
    write(train, [*pixels[:2], pixels[2, ..., 0]], "label", [0, 1, 2])
    write(test, pixels[3:], "label", [2, 0])
    examples = fedcl.load_scenario({"data": "tiny-imagenet"}).data.read()
    pixels[2] = pixels[2, ..., :1]
    assert np.array_equal(examples.inputs, pixels.transpose(0, 3, 1, 2))
    assert (examples.labels.tolist(), examples.label_names) == ([0, 1, 2, 2, 0], ("a", "b", "c"))
    assert examples.is_test.tolist() == [False] * 3 + [True] * 2

    write(test, pixels[3:, :32], "label", [2, 0])
    with pytest.raises(fedcl.InputError, match=r"not usable.*64 x 32"):
        fedcl.load_scenario({"data": "tiny-imagenet"}).data.read()


def test_the_writers_of_femnist_are_its_clients(folder):
    writers = np.arange(60) % 4
    pixels = np.broadcast_to(writers.astype(np.uint8)[:, None, None], (60, 28, 28))
    names = [f"f{writer}" for writer in writers]
    write(
        folder / "femnist" / Femnist.files[0], pixels, "character", [0, 1, 2] * 20, writer_id=names
    )
    scenario = fedcl.load_scenario({"data": {"kind": "femnist", "writers": 2}})
    _, streams = prepare(scenario, torch.device("cpu"))
    assert streams.roster.names == ("f0", "f2")
    assert streams.roster.sizes.sum() == 27
    for client, writer in enumerate([0, 2]):
        rows = streams.rows(client, 0, "train")
        assert (255 * streams.fetch(rows, 0 * rows)[0]).round().unique().tolist() == [writer]


@pytest.mark.parametrize("metadata", [None, {"huggingface": '{"info": {"features": {}}}'}])
def test_files_that_name_no_classes_have_numbered_ones(folder, metadata):
    for name in TinyImageNet.files:
        path = folder / "tiny-imagenet" / name
        write(path, np.zeros((2, 64, 64, 3), np.uint8), "label", [2, 0])
        parquet.write_table(parquet.read_table(path).replace_schema_metadata(metadata), path)
    examples = fedcl.load_scenario({"data": "tiny-imagenet"}).data.read()
    assert examples.labels.tolist() == [2, 0, 2, 0]
    assert examples.label_names == tuple(str(number) for number in range(200))
