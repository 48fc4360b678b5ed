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
    if not (path := run / RETIRED).exists():
        return set()
    names = read_json(path).get("clients")
    if not isinstance(names, list):
        raise InputError(f"{path} is damaged: it lists no clients")
    return set(map(str, names))


def retire(run: Path, name: str, undo: bool = False) -> str:
    """Retire a site, or with `undo` let it join again. Returns a sentence that says what holds."""
    if not (run / SITES).is_file():
        raise InputError(f"{run} holds no run with real sites")
    status = read_status(run)
    retired = read_retired(run)
    if name not in status["sites"]:
        raise InputError(f"the run has no client '{name}'. {suggest(name, status['sites'])}")
    if (name in retired) != undo:
        return f"Client {name} is {'not retired' if undo else 'retired already'}."
    retired ^= {name}
    if retired >= status["sites"].keys():
        raise InputError(f"client {name} is the run's last site, so it cannot be retired")
    RunFolder(run).write_json(RETIRED, {"clients": sorted(retired)})
    said = f"Client {name} may join again." if undo else f"Client {name} is retired."
    record_event(run, status["round"], "reinstated" if undo else "retired", name, said)
    return said
