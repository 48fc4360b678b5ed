"""The published protocols, on the real data."""

from collections import Counter

import numpy as np
import pytest


def test_mnist_has_its_known_size_and_brightness(build, real_data, delivered):
    real_data("mnist/t10k-labels*")
    streams = build("mnist", clients=1)
    assert delivered(streams, 0)[0].mean() == pytest.approx(0.1307, abs=1e-4)
    assert [len(streams.rows(0, 0, split)) for split in ("train", "test")] == [60_000, 10_000]


def test_made_mnist_gives_each_client_one_digit_at_a_time(build, real_data):
    real_data("mnist/t10k-labels*")
    order = [[(c + 3 * t) % 10 for t in range(5)] for c in range(5)]
    tasks = {"kind": "split", "count": 10, "order": order}
    clients = build({"kind": "mnist", "binarize": True}, tasks, clients=5).describe()["clients"]
    assert [[list(t["classes"]) for t in c["tasks"]] for c in clients] == [
        [[str(digit)] for digit in digits] for digits in order
    ]


def test_overlapped_cifar100(build, real_data):
    real_data("cifar100/*/train.bin")
    data = {"kind": "cifar100", "test_fraction": 0.2, "validation_fraction": 0.125}
    tasks = {"kind": "superclass", "setting": "task", "order": "per-client", "per_client": 10}
    streams = build(data | {"standardize": True}, tasks, clients=5)
    drawn = Counter(task for order in streams.roster.orders for task in order)
    assert (drawn.total(), streams.catalog.outputs) == (50, 100)
    for client in streams.describe()["clients"]:
        for task in client["tasks"]:
            sizes = [task["train"], task["test"], task["validation"]]
            assert sizes == pytest.approx(np.array([2100, 600, 300]) / drawn[task["task"]], abs=1)
            assert len(task["classes"]) == 5
    assert streams.catalog.output_names[:5] == ("beaver", "dolphin", "otter", "seal", "whale")
    assert streams.catalog.record["scaling"]["mean"] == pytest.approx(
        [0.507, 0.487, 0.441], abs=2e-3
    )


def test_the_binary_sets_are_cut_five_to_one_to_one(build, real_data):
    names = ["adult", "connect4", "tretail", "rcv1"]
    for name in names:
        real_data(f"debd/{name}.*")
    data = {"kind": "debd", "names": names, "test_fraction": 1 / 7, "validation_fraction": 1 / 6}
    streams = build(data, "datasets", clients=4)
    assert streams.catalog.input_shape == (150,)
    for task in streams.describe()["clients"][0]["tasks"]:
        assert [task["validation"], task["test"]] == pytest.approx([task["train"] / 5] * 2, abs=2)
