"""From a file, a method and overrides to one checked scenario."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedcl.core.errors import InputError, suggest
from fedcl.data import SOURCES
from fedcl.migrations.scenarios import is_written_out, todays_scenario
from fedcl.models import MODELS
from fedcl.scenario.errors import explain
from fedcl.scenario.layers import Layer, Overrides, blame, override_layers
from fedcl.scenario.limits import check_limits
from fedcl.scenario.merge import merge, unpack
from fedcl.scenario.objects import Namer
from fedcl.scenario.presets import chosen_layers, preset_layers
from fedcl.scenario.relocation import relocated
from fedcl.scenario.schema import Scenario
from fedcl.scenario.shipped import shipped_scenarios
from fedcl.scenario.syntax import MAX_DEPTH, LocatedError

ScenarioSource = str | os.PathLike[str] | Mapping[str, Any] | Scenario

_OWN_KIND = re.compile(r"(?!flower:)[\w./-]+:\w+")


def load_scenario(
    source: ScenarioSource,
    *,
    method: str | None = None,
    overrides: Overrides = (),
    seed: int | None = None,
) -> Scenario:
    """Read and check a scenario: a file, a shipped name, a mapping, or a `Scenario` to vary.

    `method` names a preset that wins over the source. `overrides`, either `"a.b=V"` strings or a
    mapping from dotted keys, win over everything. A mistake raises `InputError`.
    """
    with located(source, method=method, overrides=overrides, seed=seed) as scenario:
        return scenario


@contextmanager
def located(
    source: ScenarioSource,
    *,
    method: str | None = None,
    overrides: Overrides = (),
    seed: int | None = None,
) -> Iterator[Scenario]:
    """Load a scenario. An `InputError` from the block about one of its keys gains file and line."""
    file, folder, complete = _open(source)
    given = {"method": method, "seed": seed}
    flags = [Layer({k: v}, f"--{k} {v}") for k, v in given.items() if v is not None]
    flags += override_layers(overrides)
    namer = Namer()

    layers = [file, *flags]
    try:
        file, *flags = (replace(layer, values=namer.named(layer.values)) for layer in layers)
        folder = _base(file, flags, folder)
        layers = _stack(file, flags, complete)
        scenario = _validate(layers, folder)
    except LocatedError:
        raise
    except InputError as error:
        raise LocatedError(error.message, error.key, blame(layers, error.key, file)) from None
    except RecursionError:  # Only a mapping made in Python gets this far.
        raise InputError(f"the scenario nests more than {MAX_DEPTH} deep") from None

    try:
        yield scenario
    except LocatedError:
        raise
    except InputError as error:
        if error.key.partition(".")[0] not in Scenario.model_fields:
            raise
        raise LocatedError(error.message, error.key, blame(layers, error.key, file)) from error


def _open(source: ScenarioSource) -> tuple[Layer, Path, bool]:
    """The source's keys, the folder that its paths start from, and whether it has every key."""
    if isinstance(source, Scenario):
        return Layer(unpack(source)), Path.cwd(), True
    if isinstance(source, Mapping):
        values = todays_scenario(source, Path("the scenario"))
        return Layer(values), Path.cwd(), is_written_out(values)
    path = _find(os.fspath(source))
    file = Layer.read(path)
    values = todays_scenario(file.values, path)
    if complete := is_written_out(values):
        values = relocated(values, path.resolve().parent)
    return Layer({"name": path.stem, **values}, file.origin, file.lines), path.parent, complete


def _find(name: str) -> Path:
    shipped = shipped_scenarios()
    # os.path answers False, where pathlib would raise, for a name that no file could have.
    path = Path(os.path.expanduser(name))  # noqa: PTH111
    is_folder = os.path.isdir(path)  # noqa: PTH112
    if os.path.lexists(path) and not is_folder:
        return path
    if name in shipped:
        return shipped[name]
    if is_folder:
        inside = path / "scenario.yaml"
        hint = f" Did you mean '{inside}'?" if os.path.lexists(inside) else ""
        raise InputError(f"'{name}' is a folder, not a scenario file.{hint}")
    nearby = path.parent.glob("*.y*ml") if os.path.isdir(path.parent) else ()  # noqa: PTH112
    known = [*shipped, *map(str, nearby)]
    raise InputError(
        f"there is no scenario file or shipped scenario '{name}'. {suggest(name, known)}"
    )


def _base(file: Layer, flags: list[Layer], folder: Path) -> Path:
    for layer, start in [(file, folder), *((flag, Path.cwd()) for flag in flags)]:
        if (base := layer.values.get("base")) is not None:
            if not isinstance(base, str | Path) or "\0" in str(base):
                raise InputError(f"expected a path, not {base!r}.", "base")
            folder = start / os.path.expanduser(base)  # noqa: PTH111
    return folder.resolve()


def _stack(file: Layer, flags: list[Layer], complete: bool) -> list[Layer]:
    """Every layer, from the one that yields to all others to the one that wins."""
    chosen = [flag.values["method"] for flag in flags if "method" in flag.values]
    name = chosen[-1] if chosen else file.values.get("method")
    if name is None:
        return [file, *flags]
    if chosen:
        return [*chosen_layers(name, file, flags, complete), *flags]
    if complete:  # It has its preset in it already, as that was at the time.
        return [file, *flags]
    return [*preset_layers(name, [file, *flags]), file, *flags]


def _flatten(layers: list[Layer], folder: Path) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for layer in layers:
        values = merge(values, layer.without("base").values, Scenario, folder)
    return values


def _validate(layers: list[Layer], folder: Path) -> Scenario:
    values = _flatten(layers, folder)
    with suppress(InputError, ValidationError):  # Reported below, with its key.
        tokeniser = MODELS.build(values.get("model", "mlp"), {"base": folder}).tokeniser
        if tokeniser and "data" in values:
            data = values["data"]
            kind = data.get("kind") if isinstance(data, dict) else data
            encoder = {"weights": tokeniser, "tokens": True}
            layers = [Layer({"data": {"kind": kind, "encoder": encoder}}), *layers]
            values = _flatten(layers, folder)
    with suppress(InputError, ValidationError):
        if implied := SOURCES.build(values.get("data"), {"base": folder}).implied():
            values = _flatten([Layer(implied), *layers], folder)
    try:
        scenario = Scenario.model_validate(values, context={"base": folder})
    except ValidationError as failure:
        raise explain(failure, values) from None
    dump = scenario.model_dump(mode="json", exclude={"name", "description"})
    check_limits(dump)
    # Paths are absolute by now. Only own code still needs the folder, to be imported again.
    return scenario.model_copy(update={"base": folder}) if _names_own_code(dump) else scenario


def _names_own_code(node: Any) -> bool:
    if isinstance(node, dict | list):
        return any(map(_names_own_code, node.values() if isinstance(node, dict) else node))
    return isinstance(node, str) and _OWN_KIND.fullmatch(node) is not None
