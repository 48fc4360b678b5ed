"""A user's own data."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import PrivateAttr

from fedcl.core import in_memory
from fedcl.core.importing import import_object
from fedcl.data.examples import Examples
from fedcl.data.flower_datasets import PARTITION, is_federated
from fedcl.data.own.options import FileOptions, is_reference
from fedcl.data.period_rules import PeriodRules
from fedcl.data.sources.base import Source


class Files(FileOptions):
    """Your own table, arrays, images or data set."""

    _held: tuple[in_memory.HeldData, ...] = PrivateAttr(default=())
    """Data that was given in Python stays findable for as long as these options are kept."""

    def model_post_init(self, context: Any) -> None:
        paths = filter(None, (self.path, self.test_path))
        self._held = tuple(filter(None, map(in_memory.held_at, paths)))

    def implied(self) -> dict[str, Any]:
        implied: dict[str, Any] = {}
        if self.task is not None or (self.time and self.period not in (None, "none")):
            implied["tasks"] = "column"
        if self.client is None and _is_federated(self.path):
            implied["data"] = {"kind": self.kind, "client": PARTITION}
        if self.client is not None or "data" in implied:
            implied["clients"] = {"partition": "column"}
        return implied

    @property
    def declared_rows(self) -> int | None:
        return self.public.rows if self.public else None

    def load(
        self, seed: int, agreed: dict[str, Any] | None = None, site: str | None = None
    ) -> Examples:
        return self.load_under(PeriodRules(), seed, agreed, site)

    def load_under(
        self, rules: PeriodRules, seed: int, agreed: dict[str, Any] | None, site: str | None
    ) -> Examples:
        from fedcl.data.own.loading import load  # Only own data needs the table libraries.

        return load(self, rules, seed, agreed, site)


def _is_federated(path: Path) -> bool:
    """Whether the path is a `module:name` for a `FederatedDataset`, which loads no row yet."""
    if path.name == in_memory.DATA and not in_memory.held_at(path):
        return False  # A trained model needs no data, and reading it reports that it is gone.
    if not is_reference(path):
        return False
    found = import_object(path.name, path.parent)
    if callable(found) and "flwr_datasets" in sys.modules:
        with suppress(Exception):  # Reading the data reports it.
            found = found()
    return is_federated(found)


def adapt(kind: str, folder: Path) -> type[Source] | None:
    """As a kind, a `module:name` that is no `Source` is short for `files` with that path."""
    found = import_object(kind, folder)
    return None if isinstance(found, type) and issubclass(found, Source) else Files
