import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

CPU = torch.device("cpu")
ROW = np.array([0])


def test_pixels_are_divided_by_the_full_scale_in_the_chosen_type(build, given):
    streams = build(given(np.uint8([[0, 51, 255]]), full_scale=255))
    inputs, targets = streams.to(CPU, torch.float64).fetch(ROW, ROW)
    assert inputs.tolist() == [[0, 0.2, 1]]
    assert targets.dtype == torch.int64
    assert streams.fetch(ROW, ROW)[0].dtype == torch.float32
    assert not streams.catalog.binary


def test_binarize_cuts_above_127(build, given):
    streams = build(given(np.uint8([[0, 127, 128, 255]]), full_scale=255, binarize=True))
    assert streams.fetch(ROW, ROW)[0].tolist() == [[0, 0, 1, 1]]
    assert streams.catalog.binary


def test_standardizing_is_per_channel_and_blind_to_test_rows(build, given):
    # Channel 0 is 10 and 30 in training: mean 20, deviation 10. Channel 1 is constant.
    images = np.uint8([[10, 30, 7, 7], [30, 10, 7, 7], [250, 20, 7, 7]]).reshape(3, 2, 1, 2)
    streams = build(given(images, test=1, full_scale=255, standardize=True))
    inputs = streams.fetch(np.arange(3), np.zeros(3, np.int64))[0].flatten(1)
    expected = [[-1, 1, 0, 0], [1, -1, 0, 0], [23, 0, 0, 0]]
    np.testing.assert_allclose(inputs, expected, atol=1e-6)
    assert streams.catalog.record["scaling"]["mean"] == pytest.approx([20 / 255, 7 / 255])


def test_standardizing_is_blind_to_validation_rows(build, numbered, delivered):
    streams = build(numbered(20, validation_fraction=0.5, standardize=True), clients=1)
    inputs = delivered(streams, 0)[0]
    assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-6)


def test_a_permutation_moves_whole_pixels(build, given):
    image = np.arange(32, dtype=np.uint8).reshape(1, 2, 4, 4)
    streams = build(given(image), "permuted")
    views = streams.fetch(np.zeros(3, np.int64), np.arange(3))[0].flatten(2)
    assert views[0, 0].tolist() == list(range(16))
    assert (views[:, 0].sort().values == torch.arange(16)).all()
    assert (views[:, 1] == views[:, 0] + 16).all()
    assert len(views.unique(dim=0)) == 3


def test_quarter_turns_are_exact_and_anticlockwise(build, given):
    image = np.arange(32, dtype=np.uint8).reshape(1, 2, 4, 4)
    streams = build(given(image), {"kind": "rotated", "degrees": 90})
    views = streams.fetch(np.zeros(5, np.int64), np.arange(5))[0]
    for turns, view in enumerate(views):
        assert np.array_equal(view, np.rot90(image[0], turns, axes=(1, 2)))


def test_other_turns_blend_neighbours(build, given):
    # At 45 degrees an edge pixel reads from 1 / sqrt(2) off the centre along both axes.
    dot = np.uint8([0, 0, 0, 0, 1, 0, 0, 0, 0]).reshape(1, 1, 3, 3)
    streams = build(given(dot), {"kind": "rotated", "degrees": 45}).to(CPU, torch.float64)
    edge = (1 - 0.5**0.5) ** 2
    expected = [[0, edge, 0], [edge, 1, edge], [0, edge, 0]]
    np.testing.assert_allclose(streams.fetch(ROW, ROW + 1)[0][0, 0], expected, atol=1e-8)


def test_rotated_binary_images_stay_binary(build, delivered):
    streams = build({"kind": "digits", "binarize": True}, "rotated")
    assert set(delivered(streams, 0, 1)[0].ravel()) == {0, 1}
    assert not np.array_equal(delivered(streams, 0, 1)[0], delivered(streams, 0, 0)[0])


@pytest.mark.parametrize("kind", ["permuted", "rotated"])
def test_a_row_is_the_same_alone_in_a_batch_and_across_threads(build, kind):
    streams = build({"kind": "digits", "standardize": True}, kind)
    rows, tasks = np.arange(101)[::-1], np.arange(101) % 5
    with ThreadPoolExecutor(4) as pool:
        alone = pool.map(lambda i: streams.fetch(rows[i : i + 1], tasks[i : i + 1])[0], range(101))
        assert torch.equal(torch.cat(list(alone)), streams.fetch(rows, tasks)[0])


def test_writing_to_a_batch_leaves_the_data_alone(build, given):
    streams = build(given(np.float32([[3]])))
    streams.fetch(ROW, ROW)[0].zero_()
    assert streams.fetch(ROW, ROW)[0].item() == 3


@pytest.mark.parametrize("kind", ["single", "permuted", "rotated"])
def test_no_rows_are_an_empty_batch(build, kind):
    inputs, targets = build("digits", kind).fetch(ROW[:0], ROW[:0])
    assert (inputs.shape, inputs.dtype, targets.shape) == ((0, 1, 8, 8), torch.float32, (0,))


@pytest.mark.parametrize("kind", ["permuted", "rotated"])
def test_everything_moves_to_the_device(build, kind):
    streams = build({"kind": "digits", "standardize": True}, kind)
    batch = streams.to(torch.device("meta"), torch.float64).fetch(np.arange(3), np.arange(3))
    assert [part.device.type for part in batch] == ["meta", "meta"]


def test_describe_lists_tasks_in_the_clients_order_by_their_labels(build, numbered):
    tasks = {"kind": "split", "setting": "domain", "order": [[4, 0], [0]]}
    streams = build(numbered(validation_fraction=0.1), tasks, clients=2)
    whole = {"task": 4, "train": 180, "validation": 20, "test": 40, "classes": {"8": 90, "9": 90}}
    half = {"task": 0, "train": 90, "validation": 10, "test": 20, "classes": {"0": 45, "1": 45}}
    assert json.loads(json.dumps(streams.describe())) == {
        "columns": [],
        "clients": [{"id": 0, "tasks": [whole, half]}, {"id": 1, "tasks": [half]}],
    }
