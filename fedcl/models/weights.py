"""Initial weights from a safetensors file or the Hugging Face hub."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import PlainSerializer, PlainValidator, ValidationInfo
from safetensors import SafetensorError, safe_open
from torch import nn

from fedcl.core.errors import InputError
from fedcl.core.hub import file_digest, hub_file
from fedcl.core.options import base_folder
from fedcl.models.binding import Binding, qualified

_KEY = "model.weights"
_FILE = "model.safetensors"
_PICKLES = (".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?", re.ASCII)
_log = logging.getLogger(__name__)


def _read_origin(given: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(given, str | Path) or not str(given).strip() or "\0" in str(given):
        raise InputError(f"expected a .safetensors file or a hub name, not {given!r}")
    path = base_folder(info.context) / os.path.expanduser(given)  # noqa: PTH111
    if path.suffix.lower() == ".safetensors":
        return path.resolve()
    if os.path.isfile(path / _FILE):  # noqa: PTH113 (pathlib raises for a name that is too long)
        return (path / _FILE).resolve()
    if path.suffix.lower() in _PICKLES:
        raise InputError(
            f"a {path.suffix} file is a pickle, which can run code. Save the weights with "
            "safetensors.torch.save_model(model, 'weights.safetensors')."
        )
    if isinstance(given, str) and _HUB_NAME.fullmatch(given):
        return given
    raise InputError(
        f"'{given}' is neither a .safetensors file, a folder with a {_FILE}, nor a hub name such "
        "as timm/resnet18.a1_in1k"
    )


WeightsSource = Annotated[
    Path | str, PlainValidator(_read_origin, json_schema_input_type=str), PlainSerializer(str)
]
"""A local file as a `Path`, or `owner/name[@revision]` on the hub as a `str`."""


def digest(origin: Path | str) -> str:
    """A hash of the content, so that the same weights count as the same wherever they lie."""
    with _reading(origin) as path:
        return file_digest(path)


def stored_shapes(origin: Path | str) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a weights file, read from its header alone."""
    with _reading(origin) as path, safe_open(path, "pt") as file:
        names = file.keys()
        return {name: tuple(file.get_slice(name).get_shape()) for name in names}


@torch.no_grad()
def load_weights(module: nn.Module, origin: Path | str, head: str | None, outputs: int) -> None:
    """Fill `module`. The layer `head` stays fresh if the file has none with `outputs` units."""
    shapes = stored_shapes(origin)
    binding = Binding(module)
    state = {name: binding[binding.canonical[name]] for name in binding.persistent}
    extra = binding.extra_state().keys() & shapes.keys()
    fresh = set() if head is None else _fresh_head(module, head, outputs, shapes)
    aliases = defaultdict(list)  # A tied tensor is stored under any one of its names.
    for name, tensor in state.items():
        if name not in fresh:
            aliases[id(tensor)].append(name)
    wanted = []
    for names in aliases.values():
        name = next((alias for alias in names if alias in shapes), names[0])
        if name in shapes or not name.endswith("num_batches_tracked"):
            wanted.append(name)
    unused = [name for name in shapes if name not in state and name not in extra]

    missing = [name for name in wanted if name not in shapes] if wanted else list(state)
    if missing:
        others = f" It has {_some(unused)}, which the model does not." if unused else ""
        raise InputError(f"{origin} has nothing that fits {_some(missing)}.{others}", _KEY)
    if wrong := [name for name in wanted if shapes[name] != tuple(state[name].shape)]:
        more = f", and {len(wrong) - 1} more differ" if len(wrong) > 1 else ""
        raise InputError(
            f"'{wrong[0]}' has the shape {shapes[wrong[0]]} in {origin} and "
            f"{tuple(state[wrong[0]].shape)} in the model{more}",
            _KEY,
        )
    with _reading(origin) as path, safe_open(path, "pt") as file:
        for name in wanted:
            state[name].copy_(file.get_tensor(name))
            if isinstance(state[name], nn.Parameter) and not state[name].isfinite().all():
                raise InputError(f"'{name}' in {origin} has values that are not finite", _KEY)
        binding.set_extra_state({name: file.get_tensor(name) for name in extra})
    if unused:
        _log.warning("The model has no place for %s of %s.", _some(unused), origin)


def _fresh_head(
    module: nn.Module, head: str, outputs: int, shapes: dict[str, tuple[int, ...]]
) -> set[str]:
    tensors = module.get_submodule(head).state_dict(prefix=qualified(head, ""))
    stored = {name: shapes[name] for name in tensors if name in shapes}
    resized = any(shape[:1] != tensors[name].shape[:1] for name, shape in stored.items())
    same_inputs = all(shape[1:] == tensors[name].shape[1:] for name, shape in stored.items())
    classifies = any(tensor.shape[:1] == (outputs,) for tensor in tensors.values())
    return set(tensors) if classifies and (not stored or (resized and same_inputs)) else set()


def _some(names: list[str]) -> str:
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return ", ".join(f"'{name}'" for name in names[:3]) + more


@contextmanager
def _reading(origin: Path | str) -> Iterator[Path]:
    path = origin if isinstance(origin, Path) else hub_file(origin, _FILE, _KEY)
    try:
        path.open("rb").close()  # for a clearer OSError than safetensors gives
        yield path
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}", _KEY) from None
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}", _KEY) from None
