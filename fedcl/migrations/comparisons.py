"""Comparisons and tunings of format 1: their table, and the hashes in their run folders' names."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.core.formats import FORMAT, read_versioned
from fedcl.data.build import files_fingerprint
from fedcl.data.encoder import KEY, Encoder
from fedcl.migrations.records import read_summary
from fedcl.migrations.scenarios import Settings, has_recipe_1

Row = dict[str, Any]

TRAINED_AGAIN = (
    "An earlier release split the files otherwise for the runs in {out}, or prepared a pretrained "
    "model's inputs otherwise. They are trained again, so that the new runs can be ranked beside "
    "them."
)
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


def hashed_inputs(
    record: Mapping[str, Any], code: list[str], own_files: Iterable[Path], run: Path
) -> Iterator[tuple[Mapping[str, Any], list[str]]]:
    """Each record of data and list of code digests that the name of a stored `run` may cover.

    Format 1 hashed no own code, so only the files' times can tell that it is unchanged.
    """
    yield record, code
    if _has_first_defaults(record):
        agreement = {key: value for key, value in record["agreement"].items() if key != "defaults"}
        record = {**record, "agreement": agreement}
        yield record, code
    begun = (run / "data.json").stat().st_mtime
    if all(file.stat().st_mtime <= begun for file in own_files):
        yield record, []


def with_former_digest(record: Mapping[str, Any], encoder: Encoder | None) -> dict[str, Any]:
    """Today's record of data, with the digest of a stored run's `encoder` under its recipe."""
    if encoder is None or KEY not in record["files"]:
        return dict(record)
    files = record["files"] | {KEY: encoder.digest()}
    return {**record, "files": files, "fingerprint": files_fingerprint(files)}


def has_former_inputs(settings: Settings, record: Mapping[str, Any]) -> bool:
    """Whether a stored run was tested on other rows or features than a new one would be."""
    return has_recipe_1(settings) or _has_first_defaults(record)


def _has_first_defaults(record: Mapping[str, Any]) -> bool:
    return "agreement" in record and record["agreement"]["defaults"] == 1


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
