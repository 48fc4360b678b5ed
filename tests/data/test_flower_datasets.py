"""Flower Datasets' partitioners and data sets in a scenario."""

import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl import InputError
from fedcl.scenario.resolved import load_streams


def holdings(tmp_path=None, **sections):
    scenario = {"data": "digits", "base": tmp_path and str(tmp_path)} | sections
    clients = load_streams(fedcl.load_scenario(scenario)).describe()["clients"]
    return [client["tasks"][0] for client in clients]


@pytest.mark.parametrize("module", ["flower", "flwr_datasets.partitioner"])
def test_a_partitioner_deals_the_rows_and_sets_the_number_of_clients(module):
    partition = {
        "kind": f"{module}:PathologicalPartitioner",
        "num_partitions": 5,
        "num_classes_per_partition": 2,
        "class_assignment_mode": "deterministic",
    }
    with pytest.warns(UserWarning):  # Flower says that classes 6 to 9 go unused.
        held = holdings(clients={"partition": partition})
    assert [list(own["classes"]) for own in held] == [[str(c), str(c + 1)] for c in range(5)]


def test_rows_that_a_partitioner_leaves_out_go_to_no_one():
    partition = {"kind": "flower:SizePartitioner", "partition_sizes": [30, 70]}
    with pytest.warns(UserWarning):
        held = holdings(clients={"count": 2, "partition": partition})
    assert [own["train"] for own in held] == [30, 70]


def test_the_scenarios_seed_decides_the_partition():
    clients = {"count": 3, "partition": {"kind": "flower:DirichletPartitioner", "alpha": 0.5}}
    first, again, other = (holdings(clients=clients, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert sum(own["train"] for own in first) == 1797 - 359


@pytest.mark.parametrize(
    ("partition", "cause"),
    [
        ({"kind": "flower:DirichletPartitoner"}, "flower:DirichletPartitioner"),
        ({"kind": "flower:DirichletPartitioner"}, "alpha"),
        ({"kind": "flower:IidPartitioner", "num_partitions": 4}, "clients.count.*makes 4"),
        ({"kind": "flower:NaturalIdPartitioner", "partition_by": "writer"}, "data.client"),
    ],
)
def test_a_mistake_is_named(partition, cause):
    with pytest.raises(InputError, match=cause):
        holdings(clients={"count": 3, "partition": partition})


FEDERATED = """
from pathlib import Path
from flwr_datasets import FederatedDataset
from flwr_datasets.partitioner import NaturalIdPartitioner

def make():
    here = Path(__file__).parent
    return FederatedDataset(
        dataset=str(here / "rows"), cache_dir=str(here / "cache"),
        partitioners={"train": NaturalIdPartitioner("writer")},
    )
"""


@pytest.mark.filterwarnings("ignore:The currently tested dataset")
def test_a_federated_datasets_partitions_are_the_clients(tmp_path):
    writers = np.repeat(["a", "b", "c"], [10, 20, 40])
    x = np.random.default_rng(0).normal(size=(70, 3)).tolist()
    (tmp_path / "rows").mkdir()
    frame = pd.DataFrame({"x": x, "label": np.arange(70) % 2, "writer": writers})
    frame.to_parquet(tmp_path / "rows/train.parquet")
    (tmp_path / "federated.py").write_text(FEDERATED)
    (tmp_path / "s.yaml").write_text("data: federated:make\nschedule: {rounds_per_task: 1}\n")
    result = fedcl.run(tmp_path / "s.yaml", tmp_path / "run", device="cpu")
    clients = load_streams(result.scenario).describe()["clients"]
    sizes = sorted((c["tasks"][0]["train"], c["tasks"][0]["test"]) for c in clients)
    assert sizes == [(8, 2), (16, 4), (32, 8)]
