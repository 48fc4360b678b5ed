"""What a module holds beside its `state_dict`: plain attributes and non-persistent buffers."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedcl.core.tensors import Tensors
from fedcl.models.binding import qualified

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_DEPTH = 3


class Attributes:
    """The attributes of a module's layers, as they were when this was made."""

    def __init__(self, module: nn.Module) -> None:
        self._layers = dict(module.named_modules())
        self._values = {path: dict(_attributes_of(layer)) for path, layer in self._layers.items()}
        self._fingerprints = _fingerprint(self._values, _DEPTH + 2)

    def changed(self) -> list[tuple[str, str]]:
        """The layer's path and the name of each attribute that has been set or modified since."""
        return [
            (path, name)
            for path, layer in self._layers.items()
            for name, value in _attributes_of(layer)
            if name not in self._fingerprints[path]
            or _fingerprint(value, _DEPTH) != self._fingerprints[path][name]
        ]

    def restore(self) -> bool:
        """Undo assignments. False if an attribute was modified in place, which stays so."""
        for path, name in self.changed():
            if name in self._values[path]:
                _assign(self._layers[path], name, self._values[path][name])
            else:
                delattr(self._layers[path], name)
        return not self.changed()

    def numbers(self) -> Tensors:
        """The changed attributes that are numbers, generators or tensors outside autograd."""
        found: Tensors = {}
        for path, name in self.changed():
            value = getattr(self._layers[path], name)
            full = qualified(path, name)
            if isinstance(value, int | float):
                dtype = torch.float64 if isinstance(value, float) else None
                found[f"number/{full}"] = torch.tensor(value, dtype=dtype)
            elif isinstance(value, torch.Generator):
                found[f"generator/{full}"] = value.get_state()
            elif isinstance(value, Tensor) and not value.requires_grad:
                found[f"tensor/{full}"] = value.clone()
        return found

    def set_numbers(self, numbers: Tensors) -> None:
        """The inverse of `numbers`."""
        for key, value in numbers.items():
            kind, full = key.split("/", 1)
            path, _, name = full.rpartition(".")
            if kind == "generator":
                getattr(self._layers[path], name).set_state(value.cpu())
            else:
                restored = value.item() if kind == "number" else value.clone()
                _assign(self._layers[path], name, restored)


def _attributes_of(layer: nn.Module) -> Iterator[tuple[str, Any]]:
    # A recurrent layer refreshes its private list of weights by itself.
    skipped = ("_flat_weight",) if isinstance(layer, nn.RNNBase) else ()
    for name, value in vars(layer).items():
        if name not in _TORCH_ATTRIBUTES and not name.startswith(skipped):
            yield name, value
    for name in sorted(layer._non_persistent_buffers_set):
        yield name, layer._buffers[name]


def _assign(layer: nn.Module, name: str, value: Any) -> None:
    (layer._buffers if name in layer._buffers else vars(layer))[name] = value


@dataclass(frozen=True, eq=False)
class _Identity:
    """Equal for one object at one version. Holding the object keeps its id from being reused."""

    value: object
    version: int = 0

    def __eq__(self, other: Any) -> bool:
        same = isinstance(other, _Identity) and self.value is other.value
        return same and self.version == other.version


def _fingerprint(value: Any, depth: int) -> Any:
    """Something that stays equal for as long as `value` is not modified."""
    if isinstance(value, int | float | str | None):
        return repr(value)
    if isinstance(value, Tensor):
        return _Identity(value, 0 if isinstance(value, nn.Parameter) else value._version)
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if depth and isinstance(value, dict):
        return {key: _fingerprint(item, depth - 1) for key, item in value.items()}
    if depth and isinstance(value, list | tuple | set | deque):
        return [_fingerprint(item, depth - 1) for item in value]
    if depth and hasattr(value, "__dict__") and not callable(value):
        return _fingerprint(vars(value), depth - 1)
    return _Identity(value)
