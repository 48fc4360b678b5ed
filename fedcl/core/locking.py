"""One process at a time in a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from fedcl.core.errors import InputError


@contextmanager
def locked(folder: Path, role: str, busy: str, wait_s: float = 0) -> Iterator[None]:
    """Create a folder and lock it for this process, or raise InputError.

    `role` says what the folder is for, and `busy` begins the message for one that is locked
    already. The operating system holds the lock, so it ends with the process however that ends.
    """
    lock = FileLock(folder / ".lock", timeout=wait_s)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"{busy} {folder}") from None
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot use {folder} as the {role}: {reason}") from None
    try:
        yield
    finally:
        lock.release()
