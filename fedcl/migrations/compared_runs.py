"""Finds the runs that a comparison or a tuning of format 1 has stored, by their hashes."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedcl.data.build import files_fingerprint
from fedcl.data.encoder import KEY, Encoder
from fedcl.data.own.terms import ORDERING
from fedcl.data.sources.base import Source
from fedcl.migrations.scenarios import Settings, has_recipe_1

TRAINED_AGAIN = (
    "An earlier release split the files otherwise for the runs in {out}, or prepared a pretrained "
    "model's inputs otherwise. They are trained again, so that the new runs can be ranked beside "
    "them."
)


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


def is_split_otherwise(source: Source, seed: int, record: Mapping[str, Any]) -> bool:
    """Whether today's reading of the rows' order would give a stored run other test rows."""
    agreed = record.get("agreement")
    if agreed is None or agreed.get("ordering") == ORDERING:
        return False
    then = source.load(seed, agreed)
    now = source.load(seed, agreed | {"ordering": ORDERING})
    return not np.array_equal(then.is_test, now.is_test)


def _has_first_defaults(record: Mapping[str, Any]) -> bool:
    return "agreement" in record and record["agreement"]["defaults"] == 1
