"""A run's small files as plain values. Reading them imports none of the run's own code."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from fedcl.core.errors import InputError
from fedcl.core.formats import read_json
from fedcl.report.formatting import Score
from fedcl.results import load_run
from fedcl.results.tables import read_rows


@dataclass(frozen=True)
class Record:
    path: Path
    summary: dict[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Record":
        return cls(folder, load_run(folder).summary)

    @cached_property
    def scenario_text(self) -> str:
        path = self.path / "scenario.yaml"
        try:
            return path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None

    @cached_property
    def scenario(self) -> dict[str, Any]:
        try:
            return dict(YAML(typ="safe", pure=True).load(self.scenario_text))
        except (YAMLError, TypeError, ValueError) as error:
            raise InputError(f"{self.path / 'scenario.yaml'} is damaged: {error}") from None

    @cached_property
    def data(self) -> dict[str, Any]:
        return read_json(file) if (file := self.path / "data.json").exists() else {}

    @cached_property
    def rounds(self) -> int:
        """From the table, because a killed run's summary is older than its tables."""
        return max((int(row[0]) for row in read_rows(self.path, "rounds", "round")), default=0)

    @property
    def score(self) -> Score:
        return Score(self.summary["score"])

    @property
    def method(self) -> str:
        parts = (self.scenario["strategy"]["kind"], *_kinds(self.scenario["learner"]))
        return self.scenario.get("method") or " + ".join(p for p in parts if p != "finetune")

    @property
    def clock(self) -> str:
        """What `simulated_s` holds. A run with real sites is on the real clock."""
        return "real time" if "wire" in self.summary["communication"] else "simulated time"

    @property
    def sent(self) -> int:
        return sum(self.summary["communication"][f"{way}_bytes"] for way in ("up", "down", "peer"))

    def has(self, table: str) -> bool:
        return (self.path / f"{table}.csv").is_file()


def _kinds(section: Any) -> list[str]:
    """A learner may be a list of learners."""
    if isinstance(section, list):
        return [part["kind"] for part in section]
    return [section["kind"]]
