"""Trees of state as safetensors, with their structure as JSON inside. Nothing is pickled.

A tree is made of dicts, lists, tuples, tensors, numpy arrays, plain values and dataclasses of
types that the reader names. A tensor or dict that stands in several places is stored once. A
dataclass is stored under its own name and those of its fields, so renaming one needs a migration.
"""

import hashlib
import json
import zlib
from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, load_file, save, save_file
from torch import Tensor

from fedcl.core.disk import flush_to_disk, sync_folder
from fedcl.core.errors import RunError
from fedcl.core.tensors import Tensors

Migrate = Callable[[str, dict[str, Any]], tuple[str, dict[str, Any]]]
"""From the class name and the fields of a stored record to today's."""

ON_HOST = "on_host"
"""In the metadata of a dataclass's field: its tensors are read into RAM, whatever the device."""


class DamagedError(ValueError):
    """The bytes are not an archive, or not the one that was written."""


def to_bytes(tree: Any, types: Iterable[type] | None = None) -> bytes:
    """A tree as an archive in memory. `types` is as for `write`."""
    return save(_flatten(tree, types))


def from_bytes(
    data: bytes, types: Iterable[type], device: torch.device, migrate: Migrate | None = None
) -> Any:
    """The tree in an archive, with its tensors on `device`. Raises DamagedError."""
    try:
        return _rebuild(load(data), types, device, migrate)
    except SafetensorError as error:
        raise DamagedError(str(error)) from error


def write(tree: Any, path: Path, durable: bool = True, types: Iterable[type] | None = None) -> None:
    """Write a tree to a file, or raise OSError. It is not atomic, so write a draft and rename it.

    Given the `types` that the reader will name, it raises TypeError for a tree that holds others.
    """
    try:
        save_file(_flatten(tree, types), path)
    except SafetensorError as error:
        raise OSError(str(error)) from error
    if durable:
        with path.open("ab") as file:
            flush_to_disk(file.fileno())


def replace(tree: Any, path: Path) -> None:
    """Write a tree so that a crash leaves either the old file or the new one. Raises RunError."""
    draft = path.with_name("partial")
    try:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        write(tree, draft)
        draft.chmod(0o600)
        draft.replace(path)
    except (OSError, TypeError) as error:
        raise RunError(f"cannot write {path}: {error}") from error
    sync_folder(path.parent)


def read(
    path: Path, types: Iterable[type], device: torch.device, migrate: Migrate | None = None
) -> Any:
    """The tree in an archive file, with its tensors on `device`. Raises DamagedError."""
    try:
        return _rebuild(load_file(path), types, device, migrate)
    except (SafetensorError, OSError) as error:
        raise DamagedError(str(error)) from error


def _flatten(tree: Any, types: Iterable[type] | None) -> Tensors:
    allowed = None if types is None else set(types)
    tensors: Tensors = {}
    seen: dict[int, int] = {}
    storages: set[int] = set()

    def store(tensor: Tensor) -> str:
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        if storage.nbytes() != tensor.nbytes or storage.data_ptr() in storages:
            tensor = tensor.clone()  # safetensors refuses tensors that share memory
        storages.add(tensor.untyped_storage().data_ptr())
        tensors[str(len(tensors))] = tensor
        return str(len(tensors) - 1)

    def walk(node: Any) -> Any:
        if isinstance(node, np.generic):
            return node.item()
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, list | tuple):
            kind = "tuple" if isinstance(node, tuple) else "list"
            if set(map(type, node)) <= {int, float, str}:
                return [kind, *node]
            if node and all(entry is node[0] for entry in node) and _of_numbers(node[0]):
                return [kind, *[walk(node[0])] * len(node)]  # as a million clients' shared order
            return [kind, *map(walk, node)]
        if id(node) in seen:
            return ["again", seen[id(node)]]
        seen[id(node)] = len(seen)
        if isinstance(node, Tensor):
            return ["tensor", store(node)]
        if isinstance(node, np.ndarray):
            return ["array", store(torch.from_numpy(node.copy()))]
        if isinstance(node, dict):
            return ["dict", *([walk(key), walk(value)] for key, value in node.items())]
        if is_dataclass(node) and (allowed is None or type(node) in allowed):
            values = {field.name: walk(getattr(node, field.name)) for field in fields(node)}
            return ["record", type(node).__name__, values]
        raise TypeError(f"state cannot hold a {type(node).__name__}: use tensors, dicts and lists")

    text = json.dumps(walk(tree), separators=(",", ":")).encode()
    tensors["tree"] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return tensors | {"crc32": torch.tensor(_checksum(tensors))}


def _of_numbers(node: Any) -> bool:
    return isinstance(node, tuple) and set(map(type, node)) <= {int}


def _rebuild(
    tensors: Tensors, types: Iterable[type], device: torch.device, migrate: Migrate | None
) -> Any:
    recorded = tensors.pop("crc32", None)
    if recorded is None or recorded.flatten().tolist() != [_checksum(tensors)]:
        raise DamagedError("its checksum does not match")
    known = {cls.__name__: cls for cls in types}
    seen: list[Any] = []

    def walk(node: Any, device: torch.device = device) -> Any:
        if not isinstance(node, list):
            return node
        kind, *rest = node
        if kind in ("list", "tuple"):
            return (tuple if kind == "tuple" else list)(walk(entry, device) for entry in rest)
        if kind == "again":
            return seen[rest[0]]
        slot = len(seen)
        seen.append(None)
        if kind == "tensor":  # a copy is aligned as the original was, and frees the file
            seen[slot] = tensors.pop(rest[0]).to(device, copy=True)
        elif kind == "array":
            seen[slot] = tensors.pop(rest[0]).numpy().copy()
        elif kind == "dict":
            seen[slot] = {walk(key): walk(value, device) for key, value in rest}
        else:
            name, stored = rest
            declared = fields(known[name]) if name in known else ()
            host = {field.name for field in declared if field.metadata.get(ON_HOST)}
            cpu = torch.device("cpu")
            values = {
                key: walk(item, cpu if key in host else device) for key, item in stored.items()
            }
            if migrate:
                name, values = migrate(name, values)
            seen[slot] = known[name](**values)
        return seen[slot]

    try:
        return walk(json.loads(tensors.pop("tree").numpy().tobytes()))
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DamagedError(f"it holds something unknown ({error!r})") from error


def digest(tree: Any) -> str:
    """A hash of a tree's structure and values."""
    return hashlib.sha256(to_bytes(tree)).hexdigest()


def _checksum(tensors: Tensors) -> int:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc
