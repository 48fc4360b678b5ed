"""Replaces the data and the model functions in a scenario that was made in Python by names."""

import os
from collections.abc import Mapping
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from fedcl.core import in_memory
from fedcl.core.errors import InputError
from fedcl.core.in_memory import HeldData
from fedcl.core.options import Options
from fedcl.scenario.layers import Layer

_PATHS = ("path", "test_path")
_PLAIN = (type(None), bool, int, float, str, bytes, date, os.PathLike, Options)


class Namer:
    """Names objects. The data stays findable for as long as the namer, or a scenario, has it."""

    def __init__(self) -> None:
        self.held: list[HeldData] = []

    def named(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """A scenario's values, or some of them, with a name for each object."""
        named = dict(values)
        if "data" in values:
            named["data"] = self._data_section(values["data"])
        if "model" in values:
            named["model"] = _model_section(values["model"])
        if isinstance(methods := values.get("methods"), Mapping):
            named["methods"] = {
                method: self.named(settings) if isinstance(settings, Mapping) else settings
                for method, settings in methods.items()
            }
        return named

    def _data_section(self, section: Any) -> Any:
        if _is_data(section) and (not isinstance(section, Mapping) or "train" in section):
            section = {"path": section}
        if not isinstance(section, Mapping):
            return section
        paths = {key: self._path(section[key], key) for key in _PATHS if _is_data(section.get(key))}
        kind = {"kind": "files"} if "path" in paths else {}
        return {**kind, **section, **paths}

    def _path(self, data: Any, key: str) -> str:
        parts = data if isinstance(data, tuple) and len(data) == 2 else (data,)
        if any(getattr(part, "ndim", None) == 1 or isinstance(part, np.ndarray) for part in parts):
            raise InputError(
                "a pair is (train, test), and each part has both inputs and labels. Put arrays "
                "into a data frame, or into a torch TensorDataset(x, y).",
                f"data.{key}",
            )
        self.held.append(in_memory.hold_data(data))
        return self.held[-1].path


def _is_data(value: Any) -> bool:
    """Whether a value is data, or a function that returns it, and not a value that YAML has."""
    if isinstance(value, Mapping):
        return any(map(_is_data, value.values()))
    if isinstance(value, list | tuple):
        return any(isinstance(item, Mapping) or _is_data(item) for item in value[:1])
    return not isinstance(value, _PLAIN)


def _model_section(section: Any) -> Any:
    if isinstance(section, Mapping) and callable(section.get("kind")):
        for key, value in section.items():
            if key != "kind" and not _is_plain(value):
                raise InputError(
                    "an option must be a value that YAML can hold. Bind an object to the function, "
                    f"as in functools.partial(function, {key}=...).",
                    f"model.{key}",
                )
        return {**section, "kind": _model_section(section["kind"])}
    if isinstance(section, nn.Module):
        raise InputError(
            "give the function or the class that builds the network, because fedcl builds several, "
            "from the seed. An example is `lambda input_shape, outputs: Net(outputs)`.",
            "model",
        )
    return in_memory.hold_function(section) if callable(section) else section


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_plain, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, _PLAIN)


def give_model_again(run: Path, function: Any, trust_code: bool) -> None:
    """Let a stored run, whose model was a function in memory, use this one."""
    section = Layer.read(run / "scenario.yaml").values.get("model")
    name = str(section.get("kind") if isinstance(section, Mapping) else section)
    if not in_memory.is_function(name):
        raise InputError(f"{run} names its model '{name}', and needs no function", "model")
    if not callable(function) or isinstance(function, nn.Module):
        raise InputError("give the function or the class that builds the network", "model")
    in_memory.hold_function_again(name, function, run, trust_code)
