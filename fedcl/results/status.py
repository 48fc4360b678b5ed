"""Where a run stands, read from its folder while it runs or afterwards."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.core.formats import FORMAT, read_json, read_versioned
from fedcl.core.locking import is_locked
from fedcl.results.tables import read_rows

SITES = "sites.json"
"""Marks a run folder as a deployment's. It holds the run's id, and the sites still to be told
that the run is finished."""
STATUS = "status.json"
"""What a server last saw of its sites."""


def read_status(run: Path) -> dict[str, Any]:
    """The `state`, `round`, `rounds`, `up_bytes`, `down_bytes`, `sites` and `waiting_for` of a run.

    While a process holds the folder the state is `running`, or `waiting` for sites. Otherwise it
    is `finished`, `failed` or `interrupted`.
    """
    if not (run / "rounds.csv").is_file():
        raise InputError(f"{run} holds no run")
    file, live = run / "summary.json", is_locked(run)
    summary = read_versioned(file, FORMAT) if file.is_file() else {}
    seen = read_json(run / STATUS) if (run / STATUS).is_file() else {}
    done = up = down = 0
    # A running server may be half way through the last line.
    with suppress(*([InputError] if live else [])):
        for number, sent, received in read_rows(run, "rounds", "round", "up_bytes", "down_bytes"):
            done, up, down = number, up + sent, down + received
    state = seen.get("state", "running") if live else summary.get("status", "interrupted")
    sites = seen.get("sites", {})
    if not sites and (run / SITES).is_file() and (run / "holdings.csv").is_file():
        names = (name for [name] in read_rows(run, "holdings", "client"))
        sites = {name: {"state": "absent", "last_contact": None} for name in names}
    if not live:
        sites = {name: site | {"state": "not connected"} for name, site in sites.items()}
    return {
        "state": state,
        "round": done,
        "rounds": done if state == "finished" else summary.get("planned_rounds"),
        "up_bytes": up,
        "down_bytes": down,
        "sites": sites,
        "waiting_for": seen.get("waiting_for", []) if live else [],
        "error": None if live else summary.get("error"),
    }
