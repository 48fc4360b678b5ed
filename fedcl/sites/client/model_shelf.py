"""The models that a site keeps, each whole in a folder that is named by its version."""

import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedcl.client.store import link
from fedcl.core.disk import deny_others, sync_folder
from fedcl.core.errors import RunError
from fedcl.inference.in_use import MODELS, VERDICTS
from fedcl.inference.saved import FROZEN, GLOBAL

_MODEL_FILES = ("scenario.yaml", "data.json", GLOBAL, FROZEN, "clients")


class ModelShelf:
    """A folder gets its version as its name only when it is whole, and loses it before it is not.

    Use it only while the site's folder is claimed.
    """

    def __init__(self, site: Path) -> None:
        self.site = site
        self.path = site / MODELS
        self._draft = self.path / "partial"

    def folder(self, version: str) -> Path:
        """Where the model of this version lies."""
        return self.path / version

    def new_draft(self) -> Path:
        """An empty folder to write a model into."""
        with self._writing():
            if self._draft.exists():
                shutil.rmtree(self._draft)
            self._draft.mkdir(parents=True)
        return self._draft

    def keep_draft(self, version: str) -> None:
        """Give the draft its version, unless that model is here already."""
        with self._writing():
            if not self.folder(version).exists():
                inside = list(self._draft.rglob("*"))
                deny_others(self.path, self._draft, *inside)
                for folder in filter(Path.is_dir, [self._draft, *inside]):
                    sync_folder(folder)
                self._draft.rename(self.folder(version))
                sync_folder(self.path)

    def adopt(self, version: str) -> None:
        """Keep the model that lies in the site's folder itself, where no verdict has put it."""
        draft = self.new_draft()
        with self._writing():
            for name in _MODEL_FILES:
                _link_all(self.site / name, draft / name)
        self.keep_draft(version)

    def show(self, source: Path) -> None:
        """Link a model's files into the site's folder itself, for programs other than fedcl."""
        with self._writing():
            shutil.rmtree(self.site / "clients", ignore_errors=True)
            for path in source.iterdir():
                _link_all(path, self.site / path.name)

    def keep_only(self, versions: Collection[str | None]) -> None:
        """Delete all other models, and the draft."""
        with self._writing():
            shutil.rmtree(self._draft, ignore_errors=True)
            for folder in list(self.path.iterdir()):
                if folder.is_dir() and folder.name not in versions:
                    shutil.rmtree(folder.rename(self._draft))

    def clear(self) -> None:
        """Delete every model but the draft, and all verdicts."""
        with self._writing():
            shutil.rmtree(self.site / "clients", ignore_errors=True)
            for name in (GLOBAL, FROZEN, VERDICTS):
                (self.site / name).unlink(missing_ok=True)
            for folder in self.path.glob("v*"):
                shutil.rmtree(folder)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise RunError(f"cannot keep the models in {self.path}: {cause}") from error


def _link_all(source: Path, target: Path) -> None:
    """Link a file, or all that is in a folder. A file that is there is replaced in one step."""
    if source.is_dir():
        target.mkdir(mode=0o700, exist_ok=True)
        for path in source.iterdir():
            _link_all(path, target / path.name)
    elif source.exists() and not (target.exists() and target.samefile(source)):
        draft = target.with_name(f".{target.name}.partial")
        draft.unlink(missing_ok=True)
        link(source, draft)
        draft.replace(target)
