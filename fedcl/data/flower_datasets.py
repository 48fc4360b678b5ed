"""Flower Datasets: its partitioners as partitions, and a `FederatedDataset` as data."""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.random import Generator
from pydantic import ConfigDict

from fedcl.core.errors import InputError, suggest
from fedcl.core.importing import import_object
from fedcl.data.catalog import Indices
from fedcl.data.partitions import Partition, Pool

PREFIX = "flower:"
PARTITION = "partition"
"""The column that says which partition of a `FederatedDataset` a row came from."""
_KEY = "clients.partition"


class FlowerPartition(Partition):
    """Deals each task with a partitioner of Flower Datasets, which takes its own options."""

    model_config = ConfigDict(extra="allow")
    partitioner: ClassVar[type]

    def deal(self, train: Pool, clients: int, rng: Generator) -> Indices:
        from datasets import Dataset

        usual = {
            "num_partitions": clients,
            "partition_by": "label",
            "seed": int(rng.integers(2**31)),
        }
        accepted = inspect.signature(self.partitioner).parameters
        options = {k: v for k, v in usual.items() if k in accepted} | (self.model_extra or {})
        if options.get("partition_by", "label") != "label":
            raise InputError(
                "a partitioner is shown the column 'label' alone. To make a client of each value "
                "of another column, name that column in data.client.",
                f"{_KEY}.partition_by",
            )
        try:
            partitioner = self.partitioner(**options)
            rows = {"label": train.labels, "row": np.arange(len(train))}
            partitioner.dataset = Dataset.from_dict(rows)
            parts = map(partitioner.load_partition, range(partitioner.num_partitions))
            shares = [np.asarray(part.to_dict()["row"], np.int64) for part in parts]
        except Exception as error:  # A partitioner may raise anything.
            raise InputError(f"{self.kind} raised {type(error).__name__}: {error}", _KEY) from error
        if len(shares) != clients:
            cause = f"{self.kind} makes {len(shares)} partitions, and {clients} clients need one"
            raise InputError(cause, "clients.count")
        owners = np.full(len(train), -1)
        for client, share in enumerate(shares):
            owners[share] = client
        if (owners >= 0).sum() != sum(map(len, shares)):
            raise InputError(f"{self.kind} gives a row to several clients", _KEY)
        return owners


_wrapped: dict[type, type[Partition]] = {}


def adapt(kind: str, folder: Path) -> type[Partition] | None:
    """Wraps `flower:Name`, or a `module:Name` that is a partitioner of Flower Datasets."""
    found = _built_in(kind) if kind.startswith(PREFIX) else import_object(kind, folder)
    library = sys.modules.get("flwr_datasets.partitioner")
    if not (library and isinstance(found, type) and issubclass(found, library.Partitioner)):
        return None
    members = {"partitioner": found, "__module__": __name__}
    # One class for each partitioner, so that equal scenarios compare equal.
    return _wrapped.setdefault(found, type("FlowerPartition", (FlowerPartition,), members))


def is_federated(data: Any) -> bool:
    """Whether this is a `FederatedDataset`. It imports nothing."""
    library = sys.modules.get("flwr_datasets")
    return library is not None and isinstance(data, library.FederatedDataset)


def splits_of(federated: Any) -> dict[str, Any]:
    """The training rows with their `PARTITION`, and the test rows if those are partitioned too."""
    from datasets import concatenate_datasets

    splits = {}
    partitioners = federated.partitioners
    for split in partitioners.keys() & {"train", "test"}:
        parts = [
            federated.load_partition(n, split) for n in range(partitioners[split].num_partitions)
        ]
        numbered = [part.add_column(PARTITION, [n] * len(part)) for n, part in enumerate(parts)]
        splits[split] = concatenate_datasets(numbered)
    if "train" not in splits:
        raise InputError("the FederatedDataset has no partitioner for its split 'train'")
    return splits


def _built_in(kind: str) -> Any:
    try:
        library = import_module("flwr_datasets.partitioner")
    except ImportError:
        raise InputError(
            "it needs Flower Datasets: pip install 'fedcl[datasets]'", "kind"
        ) from None
    known = [PREFIX + name for name in library.__all__]
    if kind not in known:
        raise InputError(f"Flower Datasets has no such partitioner. {suggest(kind, known)}", "kind")
    return getattr(library, kind.removeprefix(PREFIX))
