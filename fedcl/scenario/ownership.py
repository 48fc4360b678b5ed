"""Whose a setting is, and when it may change.

The model, the method, the meaning of the columns and privacy are everyone's. How a file is read is
each party's own, and is compared neither between parties nor with a checkpoint.
"""

from collections.abc import Mapping
from typing import Any

from fedcl.data.own import sites
from fedcl.data.own.source import Files
from fedcl.scenario.comparison import Change, changes
from fedcl.scenario.dump import hash_of, portable
from fedcl.scenario.schema import Scenario

_OF_A_FILE = (
    "data.separator",
    "data.encoding",
    "data.sheet",
    "data.header",
    "data.decimal",
    "data.date_format",
    "data.rename",
    "data.ignore",
    "data.missing",
    "data.missing_values",
    "data.match_case",
    "data.scale",
)
ROUNDS = "schedule.rounds_per_task"
_ADJUSTABLE = (
    "training.lr",
    "training.lr_schedule",
    "training.weight_decay",
    "training.clip_norm",
    "training.batch_size",
    "training.epochs",
    "training.steps",
    "strategy.server_lr",
    "clients.sampling",
    "schedule.deadline",
    "schedule.quorum",
    ROUNDS,
)


def shared_changes(stored: Mapping[str, Any], scenario: Scenario) -> list[Change]:
    """As `changes`, without the settings that are each party's own."""
    local = _local_keys(scenario)
    return [change for change in changes(stored, scenario) if not _is_under(change.key, local)]


def shared_fingerprint(scenario: Scenario) -> str:
    """A hash of the settings that are everyone's, which is the same at every party."""
    settings = portable(scenario)
    for dotted in _local_keys(scenario):
        section, key = dotted.split(".")
        settings[section].pop(key, None)
    return hash_of(settings)


def is_adjustable(key: str) -> bool:
    """Whether a run on a user's own files may change this setting when a period opens."""
    return _is_under(key, _ADJUSTABLE)


def _local_keys(scenario: Scenario) -> tuple[str, ...]:
    if sites.hold_own_rows(scenario.data, scenario.clients.partition):
        # The files say who the clients are. A server only waits for so many at its first start.
        return (*_OF_A_FILE, "clients.count")
    return _OF_A_FILE if isinstance(scenario.data, Files) else ()


def _is_under(key: str, sections: tuple[str, ...]) -> bool:
    return any(key == section or key.startswith(f"{section}.") for section in sections)
