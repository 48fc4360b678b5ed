"""`events.csv`: what has happened to a run with real sites. No resume or rollback erases a row."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from fedcl.core.errors import RunError
from fedcl.results.record import SitesRecord
from fedcl.results.tables import EVENTS, encode_rows, read_rows

Event = Literal[
    "cut_off",
    "left_out",
    "stuck",
    "stopped",
    "turned_away",
    "returned",
    "started_afresh",
    "rejected",
    "arrived",
    "retired",
    "reinstated",
    "waiting",
    "resumed",
    "extended",
    "data_changed",
    "rolled_back",
    "refused",
    "held_back",
    "forgotten",
]
MOST_SPANS = 10


def timestamp() -> str:
    """The present time in UTC, as ISO 8601 to the second."""
    return f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"


def record_event(run: Path, after_round: int, event: Event, client: str, detail: str) -> None:
    """Append one row. It is a single write, so a command may add one beside a running server."""
    path = run / "events.csv"
    row = (timestamp(), after_round, event, client, detail)
    try:
        with path.open("ab", buffering=0) as file:
            length = file.tell()
            data = encode_rows([row] if length else [tuple(EVENTS), row], len(EVENTS))
            if file.write(data) != len(data):
                file.truncate(length)
                raise RunError(f"cannot write {path}: the disk is full")
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from error


def read_events(run: Path) -> list[dict[str, Any]]:
    """Every event of the run, oldest first."""
    path = run / "events.csv"
    rows = read_rows(run, "events", *EVENTS) if path.is_file() and path.stat().st_size else ()
    return [dict(zip(EVENTS, row, strict=True)) for row in rows]


def absences(sites: SitesRecord, rounds: int) -> list[str]:
    """A sentence for each site that has missed rounds, and for each that is retired."""
    sentences = []
    for name, spans in sites["absent"].items():
        missed = sum(last - first + 1 for first, last in spans)
        listed = [str(first) if first == last else f"{first} to {last}" for first, last in spans]
        shown = ", ".join(listed[:MOST_SPANS]) + (", ..." if len(listed) > MOST_SPANS else "")
        sentences.append(f"Client {name} was absent for {missed} of {rounds} rounds: {shown}.")
    return sentences + [f"Client {name} is retired." for name in sites["retired"]]
