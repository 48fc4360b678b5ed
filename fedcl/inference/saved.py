"""A run's model files. Clients' files leave out the frozen tensors, which are saved once."""

import json
import logging
from pathlib import Path

import torch
from safetensors import safe_open

from fedcl.core.errors import InputError
from fedcl.core.formats import read_json
from fedcl.core.tensors import Tensors
from fedcl.inference import versions
from fedcl.methods import Layout
from fedcl.migrations.archives import read_yaml
from fedcl.models.adapters import merged

GLOBAL = "model.safetensors"
FROZEN = "frozen.safetensors"
"""The frozen tensors are in the first file, or in the second if there is no global model."""
_LEFT_OUT = "left_out"
"""The key of a file's metadata that names the tensors to take from there."""
PRIVACY = "privacy"
"""The key of a file's metadata that gives a private run's guarantee, or says that there is none."""
EARLIER = "earlier"
"""The folder that keeps a run as it was before each extension, under the number of its round."""


def kept_endings(run: Path) -> dict[int, Path]:
    """By round, the copies of the run from before each of its extensions."""
    return {int(path.name): path for path in (run / EARLIER).glob("*") if path.name.isdecimal()}


def last_ending(run: Path) -> Path:
    """The folder whose models answer for a run that has not finished.

    An extension rewrites the scenario and the labels when it starts, and the models when it ends.
    Until then only the copy from before it has files that belong together.
    """
    if not (kept := kept_endings(run)):
        return run
    note = "%s has not finished its extension, so the model of round %d answers."
    logging.getLogger("fedcl").warning(note, run, max(kept))
    return kept[max(kept)]


def frozen_tensors(layout: Layout, model: Tensors) -> Tensors:
    """The parameters of a saved `model` that are frozen, from the start or after some task."""
    if not layout.runnable:  # This server writes no client's model that could leave them out.
        return {}
    names = (name for name, _ in layout.module.named_parameters(remove_duplicate=False))
    frozen = layout.fixed.union(layout.settles)
    return {name: model[name] for name in names if layout.canonical[name] in frozen}


def without(frozen: Tensors, model: Tensors) -> tuple[Tensors, dict[str, str] | None]:
    """What to save of `model` where `frozen` is saved already, and the file's metadata."""
    same = {name for name, tensor in frozen.items() if torch.equal(tensor, model[name])}
    differing = {name: tensor for name, tensor in model.items() if name not in same}
    return differing, {_LEFT_OUT: json.dumps(sorted(same))} if same else None


def read_model(folder: Path, file: Path) -> Tensors:
    """The whole model in a `file` of the run's `folder`, with any adapters added into it.

    Raises OSError or SafetensorError if a file is damaged.
    """
    return merged({name: tensor.clone() for name, tensor in _mapped(folder, file).items()})


def read_version(file: Path, rounds: int | None = None) -> str:
    """The version of the model in a file. It raises as `read_model` does.

    A file that names none gets one from its weights, and from the `rounds` of its run.
    """
    with safe_open(file, "pt") as opened:
        metadata: dict[str, str] = opened.metadata() or {}
        if versions.KEY in metadata:
            return metadata[versions.KEY]
        names = opened.keys()
        tensors = {name: opened.get_tensor(name) for name in names}
        return versions.version_of(_planned_rounds(file) if rounds is None else rounds, [tensors])


def _planned_rounds(file: Path) -> int:
    """By the files beside a model, which a server and its sites have alike. No own code is run."""
    folder = next(parent for parent in file.parents if (parent / "data.json").is_file())
    try:
        scenario = read_yaml(folder / "scenario.yaml")
        rounds = scenario["schedule"]["rounds_per_task"]
        tasks = len(read_json(folder / "data.json")["model"]["tasks"])
        return rounds * tasks if isinstance(rounds, int) else int(sum(rounds))
    except (LookupError, TypeError):  # Someone has shortened the scenario by hand.
        return 0


def saved_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """The shapes of the tensors in one of the run's models. It raises as `read_model` does."""
    file = _any_model(folder)
    return {name: tuple(t.shape) for name, t in _mapped(folder, file).items()} if file else {}


def privacy_statement(folder: Path) -> str | None:
    """What the folder's models say of privacy, if anything."""
    if (file := _any_model(folder)) is None:
        return None
    with safe_open(file, "pt") as model:
        metadata: dict[str, str] = model.metadata() or {}
    return metadata.get(PRIVACY)


def _any_model(folder: Path) -> Path | None:
    files = folder / GLOBAL, *sorted(folder.glob("clients/*.safetensors"))
    return next(filter(Path.is_file, files), None)


def _mapped(folder: Path, file: Path) -> Tensors:
    """The tensors, which keep their files open."""
    with safe_open(file, "pt") as opened:
        names = opened.keys()
        metadata = opened.metadata() or {}
        tensors = {name: opened.get_tensor(name) for name in names}
    if _LEFT_OUT not in metadata:
        return tensors
    source = folder / (GLOBAL if (folder / GLOBAL).is_file() else FROZEN)
    if not source.is_file():
        raise InputError(
            f"{file} is saved without its frozen tensors, and {folder} has neither the {FROZEN} "
            f"nor the {GLOBAL} that held them. Copy the whole folder."
        )
    with safe_open(source, "pt") as frozen:
        return tensors | {name: frozen.get_tensor(name) for name in json.loads(metadata[_LEFT_OUT])}
