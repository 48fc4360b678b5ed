"""Fetching missing files from their publishers."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError, URLError
from urllib.request import urlopen

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TransferSpeedColumn

from fedcl.core.errors import InputError

TIMEOUT_S = 30.0
"""How long a server may stay silent."""


@dataclass(frozen=True)
class Remote:
    url: str
    md5: str | None = None
    """The publisher's checksum, where there is one."""

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class _BadDownload(Exception):
    pass


def download(
    remotes: Sequence[Remote],
    folder: Path,
    check: Callable[[Path], object] | None = None,
    advice: str = "",
) -> None:
    """Puts all the files in `folder`, or none. `check` raises InputError on a malformed one."""
    if not remotes:
        return
    with staging(folder) as stage:
        for remote in remotes:
            try:
                _receive(remote, stage / remote.name)
                if check:
                    check(stage / remote.name)
            except (OSError, HTTPException, _BadDownload, InputError) as error:
                wanted = "".join(f"\n  {each.url}" for each in remotes)
                raise InputError(
                    f"cannot download {remote.name}: {_cause(error)}. {advice}"
                    f"To supply the data yourself, put these files in {folder}:{wanted}",
                    "data",
                ) from error


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder whose files move into `folder` if the block ends well.

    It lies inside `folder`, so the moves are atomic and no reader ever meets half a file.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".partial-", dir=folder) as stage:
            yield Path(stage)
            for file in Path(stage).iterdir():
                file.replace(folder / file.name)
    except OSError as error:
        raise InputError(
            f"cannot write the data to {folder}: {error.strerror}. "
            "Set FEDCL_DATA to a folder that can take it.",
            "data",
        ) from error


def _receive(remote: Remote, path: Path) -> None:
    md5 = hashlib.md5(usedforsecurity=False)
    columns = ("Downloading {task.description}", BarColumn(), DownloadColumn())
    # Left alone, rich would draw anything printed meanwhile on standard error too.
    progress = Progress(
        *columns, TransferSpeedColumn(), console=Console(stderr=True), redirect_stdout=False
    )
    with urlopen(remote.url, timeout=TIMEOUT_S) as reply, path.open("wb") as file, progress:
        size: int | None = reply.length
        bar = progress.add_task(remote.name, total=size)
        while block := reply.read(2**16):
            file.write(block)
            md5.update(block)
            progress.advance(bar, len(block))
        if size is not None and file.tell() != size:
            raise _BadDownload(f"the connection closed after {file.tell():,} of {size:,} bytes")
    if remote.md5 and md5.hexdigest() != remote.md5:
        raise _BadDownload(f"its MD5 checksum is {md5.hexdigest()}, and should be {remote.md5}")


def _cause(error: Exception) -> str:
    if isinstance(error, InputError):
        return "what arrived is not in the publisher's format"
    if isinstance(error, HTTPError):
        return f"the server answered {error.code} {error.reason}"
    return str(error.reason if isinstance(error, URLError) else error)
