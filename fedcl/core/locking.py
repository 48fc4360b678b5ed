"""One process at a time in a folder."""

import sys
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
    lock = FileLock(folder / ".lock", timeout=max(wait_s, 0.1))  # `is_locked` takes it briefly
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


def is_locked(folder: Path) -> bool:
    """Whether a process holds this folder now. It writes nothing, so any reader may ask."""
    try:
        if sys.platform == "win32":
            if (folder / ".lock").exists():
                with FileLock(folder / ".lock", timeout=0):
                    pass
        else:
            import fcntl

            with (folder / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (Timeout, BlockingIOError):
        return True
    except OSError:
        pass
    return False
