"""A comparison's run folders: what they are called, and what they hold already."""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, Literal

from fedcl.comparing.grid import Variant
from fedcl.core.errors import InputError
from fedcl.core.formats import read_versioned
from fedcl.core.locking import locked
from fedcl.core.trust import opening
from fedcl.migrations.compared_runs import hashed_inputs, with_former_digest
from fedcl.migrations.records import read_data_record
from fedcl.results.folder import strict_json
from fedcl.scenario import Scenario, fingerprint, load_scenario, portable
from fedcl.scenario.comparison import as_begun_in, changes
from fedcl.scenario.dump import fingerprints
from fedcl.scenario.own_code import code_digests, own_files
from fedcl.server.loop import is_finished


def folder_name(method: str, variant: Variant, scenario: Scenario, data: Any) -> str:
    """A run folder's name: readable words, then a hash of all that decides the result."""
    hashed = fingerprint(scenario)
    return _name(method, variant, scenario, hashed, data=data, code=code_digests(scenario))


def _name(
    method: str, variant: Variant, scenario: Scenario, hashed: str, *, data: Any, code: list[str]
) -> str:
    # A fingerprint leaves paths out, so the files behind them are told apart by their content.
    traced = scenario.clients.availability.digest()
    identity = [hashed, variant.variation, strict_json(data), traced, *code]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
    words = [method, *(f"{key.rpartition('.')[2]}-{value}" for key, value in variant.variation)]
    slug = "_".join(re.sub(r"[^a-z0-9.]+", "-", word.lower()).strip("-.") for word in words)
    return f"{slug[:64].strip('-._') or 'run'}_seed-{scenario.seed}_{digest[:10]}"


def stored_run(
    parent: Path, method: str, variant: Variant, scenario: Scenario, data: dict[str, Any]
) -> Path | None:
    """The folder under `parent` in which this release or an earlier one has put this run.

    An earlier release hashed fewer keys, and wrote another record of the same data. So each folder
    with the same words is tried under the name that its own release would have given this run.
    """
    name = folder_name(method, variant, scenario, data)
    if (parent / name).exists():
        return parent / name
    words = name.rpartition("_")[0]
    for folder in sorted(parent.glob(f"{words}_*")):
        with suppress(InputError):  # A folder that cannot be read is no result to go on from.
            record = read_data_record(folder / "data.json")
            begun = as_begun_in(scenario, folder)
            inputs = hashed_inputs(record, code_digests(begun), own_files(begun), folder)
            names_then = {
                _name(method, variant, begun, hashed, data=data_then, code=code)
                for hashed, (data_then, code) in product(fingerprints(begun), inputs)
            }
            if folder.name not in names_then:
                continue
            if _is_same_data(record, with_former_digest(strict_json(data), begun.data.encoder)):
                return folder
    return None


def _is_same_data(stored: dict[str, Any], today: dict[str, Any]) -> bool:
    if "agreement" in stored and today["files"]:  # A run reads a user's files as it began to.
        return bool(stored.get("files") == today["files"])
    return all(today.get(key) == value for key, value in stored.items())


def progress_of(folder: Path, scenario: Scenario) -> Literal["new", "begun", "finished"]:
    """How far the run of `scenario` has come. Another scenario's folder is an `InputError`."""
    if not (folder / "scenario.yaml").exists():
        return "new"
    with opening(folder):
        stored = load_scenario(folder / "scenario.yaml")
    if changes(portable(as_begun_in(stored, folder)), scenario):
        raise InputError(f"{folder} holds a run of another scenario. Move it away.")
    return "finished" if is_finished(folder) else "begun"


@contextmanager
def claim(out: Path, work: str, written: Sequence[str]) -> Iterator[None]:
    """Make the folder of a comparison or a search, and keep others out of it.

    `WORK.json` states its format. Without it, files in `written` are someone else's.
    """
    if os.path.lexists(out / "rounds.csv"):
        raise InputError(f"{out} holds a single run. Choose another folder.")
    if os.path.lexists(head := out / f"{work}.json"):
        read_versioned(head)
    elif found := ", ".join(name for name in written if os.path.lexists(out / name)):
        raise InputError(f"a {work} would overwrite {found} in {out}. Choose another folder.")
    with locked(out, f"{work}'s folder", f"another {work} is writing to"):
        yield
