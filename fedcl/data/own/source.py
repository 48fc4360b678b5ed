"""A user's own data."""

from pathlib import Path
from typing import Any

from fedcl.core.importing import import_object
from fedcl.data.examples import Examples
from fedcl.data.own.options import FileOptions
from fedcl.data.sources.base import Source


class Files(FileOptions):
    """Your own table, arrays, images or data set."""

    def implied(self) -> dict[str, Any]:
        clients = {} if self.client is None else {"clients": {"partition": "column"}}
        return clients | ({} if self.task is None else {"tasks": "column"})

    def load(
        self, seed: int, agreed: dict[str, Any] | None = None, site: str | None = None
    ) -> Examples:
        from fedcl.data.own.loading import load  # Only own data needs the table libraries.

        return load(self, seed, agreed, site)


def adapt(kind: str, folder: Path) -> type[Source] | None:
    """As a kind, a `module:name` that is no `Source` is short for `files` with that path."""
    found = import_object(kind, folder)
    return None if isinstance(found, type) and issubclass(found, Source) else Files
