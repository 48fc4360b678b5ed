"""Makes files durable and private, in the way that each operating system needs."""

import errno
import logging
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

_UNSUPPORTED = (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL)
_WINDOWS_SYSTEM = "*S-1-5-18"


def flush_to_disk(descriptor: int) -> None:
    """Wait until what was written to an open file would survive a power cut."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # Network file systems offer no more than fsync.
                raise


def deny_others(path: Path, *inside: Path) -> None:
    """Keep other users out of a file or a folder, and out of the paths `inside` that folder."""
    if sys.platform == "win32":
        _restrict_access_list(path)  # All that is inside inherits the list.
    else:
        for each in (path, *inside):
            with suppress(OSError):  # It may not be there yet, and some file systems have no modes.
                if (mode := each.stat().st_mode) & 0o077:
                    each.chmod(mode & 0o7700)


def _restrict_access_list(path: Path) -> None:
    """Windows ignores modes. The list that a path inherits may let every user read it."""
    rights = "(OI)(CI)F" if path.is_dir() else "F"
    grants = [f"{who}:{rights}" for who in (psutil.Process().username(), _WINDOWS_SYSTEM)]
    command = ["icacls", str(path.absolute()), "/inheritance:r", "/grant:r", *grants]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        logging.getLogger(__name__).warning(
            "Other users may be able to read %s: %s", path, done.stderr.strip()
        )


def replace_bytes(path: Path, data: bytes, mode: int) -> None:
    """Write a file so that a crash leaves either the old one or the new one. Raises OSError."""
    draft = path.with_name(f".{path.name}.partial")
    draft.unlink(missing_ok=True)
    with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        file.write(data)
        file.flush()
        flush_to_disk(file.fileno())
    draft.replace(path)
    sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Flush a folder to disk, so that a rename inside it survives a power cut."""
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            flush_to_disk(descriptor)
        finally:
            os.close(descriptor)
