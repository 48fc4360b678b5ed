"""Flower's messages: the one place that builds them, and payloads as Flower's records."""

import torch
from flwr.app import Array, ArrayRecord, RecordDict
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.network import WEIGHTS, Part, Payload

ARRAYS = "arrays"
"""Flower's usual name for the record of weights."""


def ensure_identity() -> None:
    """Let this process build Flower messages outside Flower's runtime.

    Flower builds none until its private, process-wide identity is set. Inside its runtime that is
    set already, and is left alone.
    """
    for name in ("run_id", "node_id", "task_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)


def to_record(part: Part) -> ArrayRecord:
    """A part as a Flower record. A sparse tensor becomes `name#shape`, `name#index`,
    `name#values`."""
    tensors: Tensors = {}
    for name, value in part.items():
        if isinstance(value, Tensor):
            tensors[name] = value
        else:
            tensors[f"{name}#shape"] = torch.tensor(value.shape)
            tensors[f"{name}#index"] = value.index
            tensors[f"{name}#values"] = value.values
    return ArrayRecord({name: Array(t.detach().cpu().numpy()) for name, t in tensors.items()})


def to_tensors(record: ArrayRecord) -> Tensors:
    """A copy of a Flower record's arrays, as tensors."""
    return {name: torch.tensor(array.numpy()) for name, array in record.items()}


def to_records(payload: Payload) -> RecordDict:
    """A payload as the content of a Flower message, with one record for each part."""
    return RecordDict({ARRAYS if n == WEIGHTS else n: to_record(p) for n, p in payload.items()})


def to_payload(content: RecordDict) -> Payload:
    """The payload in a Flower message. A lone record counts as the weights, whatever its name."""
    records = content.array_records
    return {
        WEIGHTS if name == ARRAYS or len(records) == 1 else name: _to_part(to_tensors(record))
        for name, record in records.items()
    }


def _to_part(tensors: Tensors) -> Part:
    part: dict[str, Tensor | Sparse] = {}
    for key, value in tensors.items():
        name, _, piece = key.partition("#")
        if piece == "shape":
            part[name] = Sparse(
                tuple(value.tolist()), tensors[f"{name}#index"], tensors[f"{name}#values"]
            )
        elif not piece:
            part[name] = value
    return part
