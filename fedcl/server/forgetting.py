"""Takes a site that has withdrawn its consent out of a deployed run, with all that it has touched.

The request goes into `retired.json`. Whoever holds the folder carries it out, and enters it in
`forgotten.json` last of all. Every step can be repeated, so after a crash it is simply done again.
"""

import re
import shutil
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, ValidationError

from fedcl.core.disk import sync_folder
from fedcl.core.errors import InputError, RunError, suggest
from fedcl.core.formats import read_json
from fedcl.core.locking import is_locked
from fedcl.inference.saved import EARLIER, kept_endings
from fedcl.migrations.archives import read_yaml
from fedcl.results import RunFolder
from fedcl.results.events import read_events, record_event
from fedcl.results.folder import WRITTEN
from fedcl.results.method_tables import method_tables
from fedcl.results.retirement import RETIRED, read_retired, read_withdrawn, withdraw
from fedcl.results.status import SITES, STATUS
from fedcl.results.tables import EVENTS
from fedcl.server import checkpoint, rollback

FORGOTTEN = "forgotten.json"
_DERIVED = (rollback.UNDONE, "figures", "tensorboard", f"{EARLIER}/partial")
"""Folders that may hold the scores or the models of any version."""
_RECORDS = (EARLIER, SITES, STATUS, RETIRED, FORGOTTEN, "events.csv", ".lock")
_DECISIONS = ("retired", "reinstated", "forgotten")
"""The events that say nothing of anyone's rows."""


RowsBySite = dict[str, dict[str, int]]
"""By site and period, the digest of some rows."""


class _Forgetting(BaseModel):
    """One time that sites were forgotten."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    clients: list[str]
    round: int
    """The round that the run went back to."""
    serial: int
    """The number of the first job after that round."""


class _Record(BaseModel):
    """The content of `forgotten.json`."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    done: list[_Forgetting] = []
    begun: list[str] = []
    """The sites that are being forgotten. What follows was noted before anything was deleted."""
    remaining: list[str] = []
    set_aside: RowsBySite = {}


def forget(run: Path, name: str, note: Callable[[str], None]) -> None:
    """Forget a site now, or leave that to the server that holds the folder."""
    if name not in read_withdrawn(run):
        _check_possible(run)
        _check_name(run, name)
        withdraw(run, name)
        sync_folder(run)
    if not is_pending(run):
        note(f"Client {name} is forgotten already.")
    elif is_locked(run):
        note(
            f"Client {name} is turned away from now on, but the running server still holds what it "
            "has touched. A server that follows deletes that by itself. Stop any other, and run "
            "this command again."
        )
    else:
        with RunFolder(run).claim(resume=True) as folder:
            carry_out(folder, note)


def is_pending(run: Path) -> bool:
    """Whether a site has withdrawn its consent and is not yet forgotten."""
    return bool(_pending(run))


def carry_out(folder: RunFolder, note: Callable[[str], None]) -> None:
    """Forget the sites that have asked for it, if any have. The caller has claimed the folder."""
    run = folder.path
    if not (names := _pending(run)):
        return
    try:
        record = _begin(folder, names)
        _write_status(folder, record.remaining)
        _go_back(folder, names)
        saved = checkpoint.load(run, torch.device("cpu"), note)
        round = saved[0].state.round if saved else 0
        _delete_traces(folder, names, round)
    except OSError as error:
        raise RunError(f"cannot forget in {run}: {error}. Run `fedcl forget` again.") from error
    # The sites hold later models than the run does now, and are owed the run's.
    sites = {"run": read_json(run / SITES)["run"], "untold": [], "rolled_back": saved is not None}
    folder.write_json(SITES, sites)
    start = f"round {round}" if round else "the start"
    for name in sorted(names):
        said = f"Client {name} is forgotten. The others play again from {start}."
        record_event(run, round, "forgotten", name, said)
        note(said)
    sync_folder(run)
    serial = saved[0].state.serial if saved else 0
    done = [*record.done, _Forgetting(clients=record.begun, round=round, serial=serial)]
    folder.write_json(FORGOTTEN, record.model_copy(update={"done": done, "begun": []}).model_dump())
    _name_what_is_left(run, note)


def extends(run: Path, saved: checkpoint.Checkpoint | None, extend: bool) -> bool:
    """Whether a server extends its run. After a site is forgotten, the flag has no say in that."""
    history = _read(run).done
    if history and saved is None:
        return False
    if history and saved and saved.finished and saved.state.round == history[-1].round:
        return True
    return extend


def remaining(run: Path) -> list[str] | None:
    """The sites with which the run is played again, or None if it has never forgotten one."""
    record = _read(run)
    return sorted(set(record.remaining) - read_retired(run)) if record.done else None


def rows_set_aside(run: Path) -> RowsBySite:
    """The other sites' rows that had spoiled a model, and must not spoil its replacement."""
    return _read(run).set_aside


def first_touched_serials(run: Path) -> tuple[int, ...]:
    """For each time that sites were forgotten, the first job whose state the others must delete."""
    return tuple(entry.serial for entry in _read(run).done)


# Before anything is changed


def _check_possible(run: Path) -> None:
    if not (run / SITES).is_file():
        if not (run / "scenario.yaml").is_file():
            raise InputError(f"{run} holds no run of `fedcl serve`")
        raise InputError(
            f"{run} holds no run of `fedcl serve`. To leave a client out of a simulation or of a "
            "Flower app, run that again in a new folder without its rows, and delete this one."
        )
    rollback.check_whole(run)
    scenario = read_yaml(run / "scenario.yaml")
    if scenario.get("privacy"):
        raise InputError(
            "this run is private, and playing it again would spend the other sites' budgets a "
            "second time. What it has released of any site stays within the guarantee. Stop the "
            "site's part in it with `fedcl retire`."
        )
    if scenario.get("secure_aggregation"):
        raise InputError(
            "this run has secure sums. A sum with the site and the same sum without it would give "
            "its update away, so the other sites would refuse to play again. Delete this folder "
            "and the sites' state folders, and begin a new run without the site."
        )
    if scenario and scenario["clients"]["partition"]["kind"] != "column":
        raise InputError(
            "the sites of this run hold no rows of their own: one data set is dealt among them. "
            "Begin a new run with fewer clients."
        )


def _check_name(run: Path, name: str) -> None:
    known = _known_sites(run)
    if name not in known:
        raise InputError(f"the run has no client '{name}'. {suggest(name, known)}")
    if not known - read_retired(run) - {name}:
        raise InputError(f"no other site is left to play again. To forget all, delete {run}.")


def _known_sites(run: Path) -> set[str]:
    known = {*(_clients(run) or ()), *(_clients(run / rollback.UNDONE) or ())}
    if (run / STATUS).is_file():
        known.update(read_json(run / STATUS)["sites"])
    return known.union(_read(run).remaining)


def _clients(version: Path) -> list[str] | None:
    """The sites whose rows have had a part in a version of the run. None if that is unknown."""
    if not (version / "data.json").is_file():
        return None
    agreement = _agreement(version)
    return [*map(str, agreement["clients"]), *agreement.get("set_aside", ())]


def _agreement(version: Path) -> dict[str, Any]:
    file = version / "data.json"
    return dict(read_json(file)["agreement"]) if file.is_file() else {}


def _read(run: Path) -> _Record:
    file = run / FORGOTTEN
    try:
        return _Record.model_validate(read_json(file) if file.exists() else {})
    except ValidationError as error:
        raise InputError(f"{file} is damaged: {error.errors()[0]['msg']}") from None


def _pending(run: Path) -> set[str]:
    return read_withdrawn(run).difference(*(entry.clients for entry in _read(run).done))


# Going back


def _begin(folder: RunFolder, names: set[str]) -> _Record:
    """Note what the replay needs to know of the versions that are about to be deleted."""
    run = folder.path
    record = _read(run)
    if record.begun == sorted(names):
        return record
    others = sorted(_known_sites(run) - read_withdrawn(run))
    # The sites must take the next model whatever it scores, so suspect rows get no further try.
    suspects = [setback["suspects"] for setback in read_json(run / SITES).get("setbacks", ())]
    set_aside: RowsBySite = {}
    for rows in (record.set_aside, _agreement(run).get("set_aside", {}), *suspects):
        for site in filter(rows.get, others):
            set_aside[site] = set_aside.get(site, {}) | rows[site]
    record = _Record(done=record.done, begun=sorted(names), remaining=others, set_aside=set_aside)
    folder.write_json(FORGOTTEN, record.model_dump())
    sync_folder(run)
    return record


def _go_back(folder: RunFolder, names: set[str]) -> None:
    """Return to the last finished version that none of these sites has touched, or to the start."""
    run = folder.path

    def is_untouched(version: Path) -> bool:
        clients = _clients(version)
        return clients is not None and names.isdisjoint(clients)

    if rollback.is_cut_short(run):
        rollback.take_back(folder)
    endings = kept_endings(run)
    summary = read_json(run / "summary.json") if (run / "summary.json").is_file() else {}
    # An extension writes some files before it takes `finished` out of the summary.
    is_settled = summary.get("status") == "finished" and summary["rounds"] not in endings
    if is_settled and is_untouched(run):
        return
    for _, ending in sorted(endings.items(), reverse=True):
        if is_untouched(ending):
            rollback.return_to(folder, ending)
            return
        rollback.discard(ending)
    rollback.clear(run)
    folder.clear_tables()


def _delete_traces(folder: RunFolder, names: set[str], round: int) -> None:
    run = folder.path
    for path in (run / name for name in _DERIVED):
        if path.exists():
            shutil.rmtree(path)
    for draft in run.glob(".*.partial"):
        draft.unlink()
    # An event from after that round may tell of the site's labels or rows without naming it.
    events = [
        event.values()
        for event in read_events(run)
        if (event["after_round"] < round or event["event"] in _DECISIONS)
        and not _speaks_of(event, names)
    ]
    folder.write_table("events.csv", list(EVENTS), map(list, events))
    for version in (run, *kept_endings(run).values()):
        _delete_early_events(RunFolder(version), names)


def _delete_early_events(version: RunFolder, names: set[str]) -> None:
    """A site may have been turned away, with the reason on record, before it had any part."""
    if not (version.path / "summary.json").is_file():
        return
    summary = read_json(version.path / "summary.json")
    events = summary.get("sites", {}).get("events", [])
    kept = [event for event in events if not _speaks_of(event, names)]
    if kept != events:
        version.remove("report.html")
        summary["sites"]["events"] = kept
        version.write_json("summary.json", summary)


def _speaks_of(event: Mapping[str, Any], names: Collection[str]) -> bool:
    if event["client"]:
        return event["client"] in names
    return any(re.search(rf"(?<!\w){re.escape(name)}(?!\w)", event["detail"]) for name in names)


def _write_status(folder: RunFolder, sites: list[str]) -> None:
    unseen = {name: {"state": "absent", "last_contact": None} for name in sites}
    folder.write_json(STATUS, {"state": "waiting", "waiting_for": [], "sites": unseen})


def _name_what_is_left(run: Path, note: Callable[[str], None]) -> None:
    """Files that fedcl did not write are never deleted, but may be copies of what it did."""
    known = {*WRITTEN, *method_tables(run), *_RECORDS, "mlflow.json"}
    if left := sorted(path.name for path in run.iterdir() if path.name not in known):
        note(f"These are not the run's own, and were not looked into: {', '.join(left)}.")
    if (run / "mlflow.json").exists():
        note("MLflow still holds the scores that were logged. Delete its copy of the run.")
