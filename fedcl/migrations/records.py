"""The JSON files of a run folder and of a site's state folder, read in today's format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedcl.core.formats import FORMAT, read_json, read_versioned
from fedcl.migrations.scenarios import RECIPE_1, Settings, as_they_ran

_LATER_METRICS = (
    "baseline",
    "pooled",
    "average_incremental",
    "pooled_incremental",
    "balanced_accuracy",
    "macro_f1",
    "mae",
    "r2",
    "auroc",
    "auprc",
)


def read_summary(file: Path) -> dict[str, Any]:
    """A run's `summary.json`. The figures that its release did not measure are null."""
    summary = read_versioned(file)
    if summary["format"] == FORMAT:
        return summary
    if isinstance(scored := summary.get("scored"), dict):
        scored.setdefault("missing", [])
        is_finished = summary.get("status") == "finished"
        scored.setdefault("round", summary.get("rounds") if is_finished else None)
    if isinstance(metrics := summary.get("metrics"), dict):
        for name in _LATER_METRICS:
            metrics.setdefault(name, None)
    return summary | {"format": FORMAT}


def read_data_record(file: Path) -> dict[str, Any]:
    """A run's or a site's `data.json`."""
    return data_record(read_json(file))


def data_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """A record of data, whose agreement states the defaults under which the files are read."""
    agreement = record.get("agreement")
    if not isinstance(agreement, dict):
        return dict(record)
    return {**record, "agreement": {"defaults": 1} | agreement}


def read_owner(file: Path) -> dict[str, Any]:
    """A site's `site.json`."""
    owner = read_versioned(file)
    if owner["format"] == FORMAT:
        return owner
    settings = _last_sent_settings(file.with_name("audit.jsonl"))
    if settings is None and owner.get("recipe", 1) == 1:
        settings = RECIPE_1
    owner.pop("recipe", None)
    return {"payments": 0} | data_record(owner) | {"format": FORMAT, "settings": settings}


def audited(log: Path) -> Iterator[dict[str, Any]]:
    """The entries of a site's audit log, if it has one."""
    if log.exists():
        with log.open("rb") as lines:
            for line in lines:
                with suppress(json.JSONDecodeError):  # A line that a crash cut off was never sent.
                    yield json.loads(line)


def _last_sent_settings(log: Path) -> Settings | None:
    sent = [entry["header"] for entry in audited(log) if entry["kind"] == "site_catalog"]
    return as_they_ran(sent[-1]["scenario"]) if sent else None
