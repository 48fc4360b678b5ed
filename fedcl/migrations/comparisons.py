"""The table of a comparison of format 1. A report reads it without importing torch."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.core.formats import FORMAT, read_versioned
from fedcl.migrations.records import read_summary

Row = dict[str, Any]

_UNLIKE = (
    "These methods are not ranked. An earlier release scored global and personal models on each "
    "client's own rows, which favour personal models. Run the same `fedcl compare` command again "
    "to score the saved models on common rows."
)


def read_comparison(folder: Path) -> dict[str, Any]:
    """The `comparison.json` in a folder, in today's format."""
    saved = read_versioned(folder / "comparison.json")
    if saved["format"] == FORMAT:
        return saved
    unstated = [row for row in saved["rows"] if "scored_rows" not in row]
    for row in unstated:
        _state_what_was_scored(row, folder)
    _withdraw_unlike_ranks(unstated)
    return saved | {"format": FORMAT}


def _state_what_was_scored(row: Row, folder: Path) -> None:
    """The first release left that to the summaries of the row's runs."""
    row |= {"scored_model": None, "scored_split": None, "scored_rows": "own", "caution": None}
    for run in row["runs"]:
        if run["status"] == "finished":
            with suppress(InputError):
                scored = read_summary(folder / run["folder"] / "summary.json")["scored"]
                row |= {"scored_model": scored["model"], "scored_split": scored["split"]}


def _withdraw_unlike_ranks(rows: list[Row]) -> None:
    """The first release ranked global and personal models together, on each client's own rows."""
    is_global = defaultdict(set)
    for row in rows:
        if row["scored_model"]:
            is_global[row["scored_by"]].add(row["scored_model"] == "global")
    mixed = [row for row in rows if len(is_global[row["scored_by"]]) > 1]
    for row in mixed:
        ranks = [key for key in row if key.startswith("pareto_") or "_diff" in key]
        row |= dict.fromkeys(ranks) | {"scored_rows": "unlike"}
    if mixed:
        mixed[0]["caution"] = _UNLIKE
