import math
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from safetensors.torch import save

from fedcl.core import archive

CPU = torch.device("cpu")


@dataclass
class Pair:
    left: object
    right: object = None


def again(tree):
    return archive.from_bytes(archive.to_bytes(tree, [Pair]), [Pair], CPU)


def test_plain_values_keep_their_types():
    tree = {3: [None, True, 2**80, 0.1, -math.inf, "é\n"], (1, "a"): ("list", [], {}), "": Pair(())}
    assert repr(again(tree)) == repr(tree)
    assert math.isnan(again(math.nan))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.float64])
def test_views_scalars_and_empty_tensors_keep_their_values(dtype):
    whole = torch.arange(6).reshape(2, 3).to(dtype)
    tree = [whole, whole.T, whole[1], whole.view(6), whole[0, 1], whole[:0], whole[0].expand(2, 3)]
    torch.testing.assert_close(again(tree), tree, rtol=0, atol=0)


def test_an_array_comes_back_writable():
    array = again(np.arange(4, dtype=np.int32)[::-1])
    array[0] += 1
    assert (array.tolist(), array.dtype) == ([4, 2, 1, 0], np.int32)


def test_what_is_shared_is_stored_once_and_stays_shared():
    weights = {"w": torch.ones(1000)}
    tree = [Pair(weights, weights["w"]), weights]
    assert len(archive.to_bytes(tree)) < 2 * 4000
    pair, second = again(tree)
    assert pair.left is second
    assert pair.right is second["w"]


def test_every_changed_byte_and_every_cut_is_noticed():
    data = archive.to_bytes({"w": torch.arange(3.0), "round": 7})
    for place in range(len(data)):
        changed = data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]
        for damaged in (changed, data[:place]):
            with pytest.raises(archive.DamagedError):
                archive.from_bytes(damaged, (), CPU)


def test_other_safetensors_files_are_no_archives():
    with pytest.raises(archive.DamagedError):
        archive.from_bytes(save({"w": torch.ones(1)}), (), CPU)


def test_only_the_named_classes_are_built():
    with pytest.raises(archive.DamagedError, match="Pair"):
        archive.from_bytes(archive.to_bytes(Pair(1)), (), CPU)


@pytest.mark.parametrize("value", [Pair(1), {1}, torch.nn.ReLU()])
def test_what_could_not_be_read_back_is_not_written(value, tmp_path):
    with pytest.raises(TypeError, match=type(value).__name__):
        archive.write({"state": value}, tmp_path / "file", types=())
    assert not list(tmp_path.iterdir())
