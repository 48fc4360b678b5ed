"""Fetching missing files from their publishers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from fedcl.core.errors import InputError

TIMEOUT_S = 30.0
"""How long a server may stay silent before an attempt fails."""
RETRIES = 2
"""How often a failed download is tried again."""


@dataclass(frozen=True)
class Remote:
    """A file that can be downloaded."""

    url: str
    md5: str | None = None
    """The publisher's checksum, where there is one."""

    @property
    def name(self) -> str:
        """The file's name, which is the last part of its URL."""
        return self.url.rpartition("/")[2]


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
                path = _fetch(remote, stage)
                if check:
                    check(path)
            except (OSError, ValueError, InputError) as error:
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


def _fetch(remote: Remote, folder: Path) -> Path:
    import pooch  # Slow to import, and needed only once for each data set.

    checksums = {remote.name: remote.md5 and f"md5:{remote.md5}"}
    urls = {remote.name: remote.url}
    fetcher = pooch.Pooch(folder, "", checksums, urls, retry_if_failed=RETRIES)
    downloader = pooch.HTTPDownloader(progressbar=True, chunk_size=1 << 16, timeout=TIMEOUT_S)
    path = Path(fetcher.fetch(remote.name, downloader=downloader))
    path.chmod(0o644)  # pooch's files are private, and several users may share a data folder.
    return path


def _cause(error: BaseException) -> str:
    if isinstance(error, InputError):
        return "what arrived is not in the publisher's format"
    # The HTTP libraries wrap a plain cause, such as "Connection refused", several times over.
    return _cause(error.__context__) if error.__context__ else str(error).removesuffix(".")
