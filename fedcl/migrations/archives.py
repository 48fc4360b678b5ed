"""Checkpoints and clients' states of format 1, whose classes and fields had other names."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from fedcl.core import archive
from fedcl.core.formats import FORMAT
from fedcl.core.tensors import Tensors
from fedcl.methods import Layout
from fedcl.migrations.records import data_record
from fedcl.migrations.scenarios import checkpoint_settings

_CLASSES = {
    "Flight": "PendingJob",
    "Moments": "OptimizerState",
    "Register": "ClientTable",
    "Standing": "CoordinatorState",
    "Unclosed": "BeforeTaskEnd",
}
_FIELDS = {
    "Checkpoint": {"standing": "state"},
    "ClientState": {"unclosed": "before_task_end", "tally": "measurements"},
    "Job": {"parcel": "payload"},
    "Reply": {"parcel": "payload"},
    "Standing": {
        "register": "client_table",
        "state": "strategy_state",
        "flights": "in_flight",
        "barren": "wasted_rounds",
    },
}


def todays_record(name: str, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The class and the fields of a stored record, as `archive.read` takes it for `migrate`."""
    renamed = _FIELDS.get(name, {})
    fields = {renamed.get(field, field): value for field, value in fields.items()}
    if name == "Standing":  # The first release knew only of each client's last merged task.
        positions = fields["client_table"].position
        merged = positions[positions >= 0].tolist()
        fields["trained"] = sorted({*fields.get("trained", ()), *merged})
    return _CLASSES.get(name, name), fields


def read_archive(file: Path, types: Iterable[type], device: torch.device) -> Any:
    """The tree in an archive of any format. Raises DamagedError."""
    return archive.read(file, types, device, migrate=todays_record)


def todays_checkpoint(tree: dict[str, Any], run: Path) -> dict[str, Any]:
    """The tree that `read_archive` found in a checkpoint of this run folder, in today's format."""
    if tree["format"] == FORMAT:
        return tree
    saved = tree["checkpoint"]
    clients = saved.clients
    if "checkpoints" in clients:  # The run has real sites.
        clients = {"endings": [], "missed": {}, "pace": {}, "fresh_starts": {}} | clients
    migrated = replace(
        saved,
        scenario=checkpoint_settings(saved.scenario, read_yaml(run / "scenario.yaml")),
        catalog=replace(saved.catalog, record=data_record(saved.catalog.record)),
        clients=clients,
    )
    return tree | {"format": FORMAT, "checkpoint": migrated}


def todays_weights(weights: Tensors, layout: Layout, shared: Collection[str]) -> Tensors:
    """A checkpoint's global model. Only the model's layout can tell what it lacks.

    The first release stored neither extra state nor the frozen parameters that a model writes to.
    Both had their first values in every step. It did store `lora`'s frozen base.
    """
    missing = set(shared).intersection(layout.buffers).difference(weights)
    missing -= {name for name, _ in layout.module.named_buffers()}.union(layout.added)
    frozen = layout.fixed.intersection(layout.settles)
    kept = {name: tensor for name, tensor in weights.items() if name not in frozen}
    return kept | {name: layout.initial()[name] for name in sorted(missing)}


def read_yaml(file: Path) -> dict[str, Any]:
    """The keys of a stored scenario, or none if it is lost. A server can go on without it."""
    try:
        values = YAML(typ="safe", pure=True).load(file.read_bytes())
    except (FileNotFoundError, YAMLError):
        return {}
    return values if isinstance(values, dict) else {}
