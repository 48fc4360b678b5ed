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
    """Flower builds no message outside its runtime until this private, process-wide identity is
    set. Inside its runtime it is set already, and is left alone."""
    for name in ("run_id", "node_id", "task_id"):
        try:
            getattr(TaskIdentity, name)
        except RuntimeError:
            setattr(TaskIdentity, name, 1)


def to_record(part: Part) -> ArrayRecord:
    """A sparse tensor becomes three arrays: `name#shape`, `name#index` and `name#values`."""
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
    return {name: torch.tensor(array.numpy()) for name, array in record.items()}


def to_records(payload: Payload) -> RecordDict:
    return RecordDict({ARRAYS if n == WEIGHTS else n: to_record(p) for n, p in payload.items()})


def to_payload(content: RecordDict) -> Payload:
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
