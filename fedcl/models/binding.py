"""Reading and replacing a module's tensors by name, with its extra state as tensors too."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fedcl.core.tensors import Tensors

_Place = tuple[dict[str, Any], str]


class Binding:
    """The parameters and buffers of `module`. A tied tensor goes by its first name."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.canonical: dict[str, str] = {}
        """For each name of a parameter or buffer, the first name of that tensor."""
        self.persistent: list[str] = []
        """The names that a `state_dict` holds."""
        self._places: dict[str, list[_Place]] = defaultdict(list)
        layers = list(module.named_modules(remove_duplicate=False))
        first = dict[int, str]()
        for kind in ("_parameters", "_buffers"):
            for path, layer in layers:
                held = getattr(layer, kind)
                for key, tensor in held.items():
                    if tensor is None:
                        continue
                    name = qualified(path, key)
                    self.canonical[name] = first.setdefault(id(tensor), name)
                    self._places[self.canonical[name]].append((held, key))
                    if key not in layer._non_persistent_buffers_set:
                        self.persistent.append(name)
        self.names = list(self._places)
        self._with_extra_state = [
            (qualified(path, "_extra_state"), layer)
            for path, layer in module.named_modules()
            if type(layer).get_extra_state is not nn.Module.get_extra_state
        ]

    def __getitem__(self, name: str) -> Tensor:
        held, key = self._places[name][0]
        tensor: Tensor = held[key]
        return tensor

    def __setitem__(self, name: str, tensor: Tensor) -> None:
        for held, key in self._places[name]:
            held[key] = tensor

    def tensors(self) -> Tensors:
        """The parameters and buffers that the module holds now."""
        return {name: self[name] for name in self.names}

    def adopt(self, tensors: Tensors) -> None:
        """Make the module's own tensors share the memory of `tensors`. They keep their hooks."""
        for name in self.names:
            self[name].data = tensors[name]
        self.set_extra_state(tensors)

    @contextmanager
    def replaced(self, tensors: Tensors) -> Iterator[None]:
        """A context in which the module computes with `tensors` in place of its own."""
        originals = {name: self[name] for name in tensors}
        for name, tensor in tensors.items():
            self[name] = tensor
        try:
            yield
        finally:
            for name, tensor in originals.items():
                self[name] = tensor

    def extra_state(self) -> Tensors:
        """The numbers and tensors in what the layers' `get_extra_state` gives, as copies."""
        found: Tensors = {}

        def keep(name: str, value: Tensor | float) -> None:
            dtype = torch.float64 if isinstance(value, float) else None
            found[name] = torch.as_tensor(value, dtype=dtype).detach().clone()

        for name, layer in self._with_extra_state:
            _map_values(keep, name, layer.get_extra_state())
        return found

    def set_extra_state(self, tensors: Tensors) -> None:
        """The inverse of `extra_state`. A value that `tensors` lacks stays as it is."""

        def restored(name: str, value: Tensor | float) -> Any:
            if name not in tensors:
                return value
            if isinstance(value, Tensor):
                return tensors[name].to(value, copy=True)
            return type(value)(tensors[name].item())

        for name, layer in self._with_extra_state:
            layer.set_extra_state(_map_values(restored, name, layer.get_extra_state()))


def qualified(path: str, name: str) -> str:
    """The full name of something in the layer at `path`, which is empty for the model itself."""
    return f"{path}.{name}" if path else name


def _map_values(change: Callable[[str, Any], Any], name: str, node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _map_values(change, f"{name}.{key}", value) for key, value in node.items()}
    if type(node) in (list, tuple):
        return type(node)(_map_values(change, f"{name}.{n}", value) for n, value in enumerate(node))
    return change(name, node) if isinstance(node, Tensor | int | float) else node
