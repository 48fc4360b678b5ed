"""Keeps a finished run under `earlier/<round>/` before it is extended, and goes back to it."""

import os
import shutil
from pathlib import Path

from fedcl.client.store import link
from fedcl.core.errors import InputError, RunError
from fedcl.core.formats import read_json
from fedcl.inference.saved import EARLIER, kept_endings
from fedcl.privacy.spending import Spending
from fedcl.results import RunFolder
from fedcl.results.events import record_event
from fedcl.results.folder import WRITTEN
from fedcl.results.method_tables import method_tables
from fedcl.results.privacy import statement
from fedcl.results.status import SITES
from fedcl.results.tables import TABLES
from fedcl.server.checkpoint import upgrade

UNDONE = "rolled-back"
_RESTORING = "restoring"
_GROWING = {f"{table}.csv" for table in TABLES}


def keep(run: Path, checkpoint: Path, round: int) -> None:
    """Copy a run that has finished at this `round` and `checkpoint`, unless that has been done."""
    target = run / EARLIER / f"{round:06}"
    draft = run / EARLIER / "partial"
    if target.exists():  # An extension was stopped before its first checkpoint.
        return
    upgrade(run)
    try:
        shutil.rmtree(draft, ignore_errors=True)
        _copy(run, draft, [name for name in _files_of(run) if name != "checkpoint"])
        _copy(checkpoint.parent, draft / "checkpoint", [checkpoint.name])
        draft.rename(target)
    except OSError as error:
        raise RunError(f"cannot keep the finished run in {target}: {error}") from error


def roll_back(run: Path) -> int:
    """Return a run to where it stood before its last extension. Returns that round.

    What the extension had reached is kept in `rolled-back/`, until the next rollback.
    """
    if not (run / "scenario.yaml").is_file() and not (run / EARLIER).is_dir():
        raise InputError(f"{run} holds no run to roll back")
    source = run / EARLIER / _RESTORING
    with RunFolder(run).claim(resume=True) as folder:
        try:
            if not source.exists():
                latest = _before_last_extension(run)
                upgrade(run)
                shutil.rmtree(run / UNDONE, ignore_errors=True)
                _copy(run, run / UNDONE, [name for name in _files_of(run) if name != "checkpoint"])
                latest.rename(source)  # From here on, a rollback that is cut short must be redone.
            upgrade(source)
            # The tables go before their list, so that a rollback which is redone still finds them.
            for path in (run / name for name in reversed(_files_of(run))):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
            _copy(source, run, _files_of(source))
            summary = read_json(run / "summary.json")
            round = int(summary["rounds"])
            if privacy := summary.get("privacy"):  # What has been released cannot be taken back.
                privacy |= Spending(run).figures(privacy["delta"])
                privacy["statement"] = statement(privacy)
                folder.write_json("summary.json", summary)
            if (run / SITES).is_file():
                sites = read_json(run / SITES) | {"untold": [], "rolled_back": True}
                folder.write_json(SITES, sites)
                said = f"The run is rolled back to round {round}."
                record_event(run, round, "rolled_back", "", said)
            shutil.rmtree(run / EARLIER / "partial", ignore_errors=True)
            shutil.rmtree(source.rename(run / EARLIER / "partial"))
        except OSError as error:
            raise RunError(f"cannot roll {run} back: {error}") from error
    return round


def check_whole(run: Path) -> None:
    """Raise InputError if a rollback of this run was cut short."""
    if (run / EARLIER / _RESTORING).exists():
        raise InputError(f"a rollback of {run} was cut short. Run `fedcl rollback` again.")


def _files_of(run: Path) -> list[str]:
    """The names of all that the run may have written, with its methods' tables last."""
    return [*WRITTEN, *method_tables(run)]


def _before_last_extension(run: Path) -> Path:
    summary = read_json(run / "summary.json") if (run / "summary.json").is_file() else {}
    kept = kept_endings(run)
    if summary.get("status") == "finished" and summary["rounds"] in kept:
        shutil.rmtree(kept.pop(summary["rounds"]))  # Its extension never began.
    if not kept:
        raise InputError(f"{run} holds nothing to go back to: it has kept no earlier ending")
    return kept[max(kept)]


def _copy(source: Path, target: Path, names: list[str]) -> None:
    """Files that are only ever replaced whole are hard links, which take no room."""
    target.mkdir(parents=True, exist_ok=True)
    for name in names:
        if (path := source / name).is_dir():
            _copy(path, target / name, os.listdir(path))  # noqa: PTH208
        elif name in _GROWING and path.exists():
            shutil.copyfile(path, target / name)
        elif path.exists():
            link(path, target / name)
