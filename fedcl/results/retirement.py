"""`retired.json`: the sites that have left a run for good. A running server obeys it too."""

from pathlib import Path

from fedcl.core.errors import InputError, suggest
from fedcl.core.formats import read_json
from fedcl.results.events import record_event
from fedcl.results.folder import RunFolder
from fedcl.results.status import SITES, read_status

RETIRED = "retired.json"


def read_retired(run: Path) -> set[str]:
    """The names of the run's retired sites."""
    return _read(run, "clients")


def read_withdrawn(run: Path) -> set[str]:
    """Those of the retired sites that have withdrawn their consent, and are to be forgotten."""
    return _read(run, "withdrawn")


def withdraw(run: Path, name: str) -> None:
    """Retire a site for good, and ask whoever holds the folder to forget it."""
    _write(run, read_retired(run) | {name}, read_withdrawn(run) | {name})


def retire(run: Path, name: str, undo: bool = False) -> str:
    """Retire a site, or with `undo` let it join again. Returns a sentence that says what holds."""
    if not (run / SITES).is_file():
        raise InputError(f"{run} holds no run with real sites")
    status = read_status(run)
    retired = read_retired(run)
    withdrawn = read_withdrawn(run)
    if name in withdrawn:
        raise InputError(f"client {name} has withdrawn its consent, and cannot join this run again")
    if name not in status["sites"]:
        raise InputError(f"the run has no client '{name}'. {suggest(name, status['sites'])}")
    if (name in retired) != undo:
        return f"Client {name} is {'not retired' if undo else 'retired already'}."
    retired ^= {name}
    if retired >= status["sites"].keys():
        raise InputError(f"client {name} is the run's last site, so it cannot be retired")
    _write(run, retired, withdrawn)
    said = f"Client {name} may join again." if undo else f"Client {name} is retired."
    record_event(run, status["round"], "reinstated" if undo else "retired", name, said)
    return said


def _read(run: Path, key: str) -> set[str]:
    if not (path := run / RETIRED).exists():
        return set()
    names = read_json(path).get(key, [] if key == "withdrawn" else None)
    if not isinstance(names, list):
        raise InputError(f"{path} is damaged: it lists no clients")
    return set(map(str, names))


def _write(run: Path, retired: set[str], withdrawn: set[str]) -> None:
    RunFolder(run).write_json(RETIRED, {"clients": sorted(retired), "withdrawn": sorted(withdrawn)})
