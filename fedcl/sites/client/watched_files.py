"""Notices that a site's files have changed, by their sizes and times alone."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fedcl.data.own.formats import table_files

SETTLE_S = 2.0
LOOK_S = 0.2
REST_PER_LOOK = 20
"""A folder of many images is slow to list, so the next look waits this many times as long."""


class WatchedFiles:
    """The files, folders and patterns at `paths`. A change counts once it is `settle_s` old."""

    def __init__(self, paths: Sequence[Path], settle_s: float = SETTLE_S) -> None:
        self._paths = paths
        self._settle_s = settle_s
        self._lock = threading.Lock()
        self._stamp = self._take_stamp()
        self._read_stamp: int | None = None
        self._changed_at = time.monotonic()
        self._next_look = self._changed_at

    def has_changed(self) -> bool:
        """Whether the files are not those of the last `mark_read`, and are no longer written."""
        if time.monotonic() >= self._next_look:
            self._look()
        return self._stamp != self._read_stamp and self._is_settled

    def await_settled(self, note: Callable[[str], None]) -> None:
        """Wait until the files have been left alone for a while."""
        self._look()
        said = False
        while not self._is_settled:
            time.sleep(LOOK_S)
            if self._look() and not said:
                note(f"{self._paths[0]} is still being written. This site waits until it is whole.")
                said = True

    def mark_read(self) -> None:
        """The files are about to be read as they were at the last look."""
        self._read_stamp = self._stamp

    @property
    def _is_settled(self) -> bool:
        return time.monotonic() - self._changed_at >= self._settle_s

    def _look(self) -> bool:
        """Returns whether anything has changed since the last look."""
        with self._lock:
            began = time.monotonic()
            stamp = self._take_stamp()
            ended = time.monotonic()
            self._next_look = ended + REST_PER_LOOK * (ended - began)
            changed = stamp != self._stamp
            if changed:
                self._changed_at = ended
                self._stamp = stamp
            return changed

    def _take_stamp(self) -> int:
        stamps = []
        # A file that is missing or unreadable just now is named when the site reads it.
        with suppress(OSError):
            for file in self._files():
                with suppress(OSError):
                    stat = file.stat()
                    stamps.append((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        return hash(frozenset(stamps))

    def _files(self) -> Iterator[Path]:
        for path in self._paths:
            yield from table_files(path) or (path.rglob("*") if path.is_dir() else [path])
