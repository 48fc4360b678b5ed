"""What a simulation on a user's own files keeps from one period to the next."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter, ValidationError

from fedcl.core.disk import replace_bytes
from fedcl.core.errors import InputError, RunError
from fedcl.data import Streams, placements
from fedcl.data.encoder import encoding_on
from fedcl.data.own import sites
from fedcl.data.placements import Placements
from fedcl.migrations.records import read_data_record
from fedcl.results.folder import PLACEMENTS
from fedcl.scenario import Scenario, portable
from fedcl.scenario.periods import with_adjustments
from fedcl.scenario.resolved import ResolvedScenario, load_streams, resolve
from fedcl.server import checkpoint

_MEMORY = TypeAdapter(dict[str, Placements])


def prepare_again(
    scenario: Scenario, device: torch.device, run: Path, note: Callable[[str], None]
) -> tuple[ResolvedScenario, Streams]:
    """Load the data of the run in this folder, with the periods that have opened since."""
    file = run / "data.json"
    earlier = read_data_record(file).get("agreement") if file.exists() else None
    agreed = earlier and placements.beside(earlier, _read_placements(run, earlier))
    with encoding_on(device):
        streams = load_streams(scenario, agreed)
    agreement = streams.catalog.record.get("agreement")
    if earlier and agreement and len(agreement["tasks"]) > len(earlier["tasks"]):
        saved = checkpoint.load(run, torch.device("cpu"), note)
        stored = saved[0].scenario if saved else portable(scenario)
        agreement = with_adjustments(agreement, earlier, stored, scenario)
        streams = replace(streams, catalog=sites.with_agreement(streams.catalog, agreement))
    return resolve(scenario, streams.catalog, streams.roster, device, streams), streams


def write_placements(run: Path, streams: Streams) -> None:
    """Store the side and the task of each row, before the run trains on them."""
    if streams.placements is None:
        return
    reached = {str(streams.catalog.tasks[t].name) for order in streams.roster.orders for t in order}
    memory = {client: found.with_trained(reached) for client, found in streams.placements.items()}
    try:
        replace_bytes(run / PLACEMENTS, _MEMORY.dump_json(memory), 0o666)
    except OSError as error:
        raise RunError(f"cannot write {run / PLACEMENTS}: {error.strerror}") from error


def _read_placements(run: Path, agreement: dict[str, Any]) -> dict[str, Placements] | None:
    file = run / PLACEMENTS
    if not file.exists():
        return None
    try:
        memory = _MEMORY.validate_json(file.read_bytes())
    except ValidationError:
        raise InputError(
            f"{file} is damaged. Restore it from a backup, or delete it, and the rows that are "
            "there now will count as learned."
        ) from None
    # After a rollback the file is ahead of the agreement.
    tasks = [task["name"] for task in agreement["tasks"]]
    return {client: found.taken_back_to(tasks) for client, found in memory.items()}
