"""A file of lines that only grows. Each line is on the disk before the act that it records."""

import mmap
import os
from pathlib import Path

from fedcl.core.disk import flush_to_disk, sync_folder
from fedcl.core.errors import InputError, RunError


class Journal:
    """Only its owner can read it.

    A last line without its end was cut short by a crash, so its act never happened. Such a line is
    not read, and the next one is written in its place.
    """

    def __init__(self, path: Path) -> None:
        self.path = path

    def lines(self) -> list[bytes]:
        """The whole lines. A journal that has no file yet has none."""
        try:
            return self.path.read_bytes().split(b"\n")[:-1]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None

    def append(self, line: str) -> None:
        """Add a line, and wait until the disk has it."""
        try:
            with open(self.path, "a+b", opener=_open_privately) as file:
                length = _whole_length(file.fileno())
                file.truncate(length)
                file.write(line.encode() + b"\n")
                file.flush()
                flush_to_disk(file.fileno())
            if not length:
                sync_folder(self.path.parent)
        except OSError as error:
            raise RunError(f"cannot write {self.path}: {error.strerror}") from error


def _open_privately(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def _whole_length(descriptor: int) -> int:
    """The bytes up to the end of a file's last whole line."""
    if not os.fstat(descriptor).st_size:
        return 0
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as content:
        return content.rfind(b"\n") + 1
