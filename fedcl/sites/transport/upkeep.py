"""Looks after the certificates of a party that runs for years."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import date, datetime

from fedcl.core.errors import InputError
from fedcl.sites.transport import validity
from fedcl.sites.transport.credentials import Credentials

LOOK_S = 3600.0
"""How often the files are looked at while no connection is being made."""


class Upkeep:
    """Takes up a party's renewed files, and warns once a day of each certificate that is ending."""

    def __init__(self, credentials: Credentials, note: Callable[[str], None]) -> None:
        self._credentials = credentials
        self._note = note
        self._warned_on: dict[str, date] = {}
        self._lock = threading.Lock()

    def current(self) -> Credentials:
        """The files as they are now. While they are half copied or faulty, those from before."""
        with self._lock, suppress(InputError):
            found = Credentials.read(self._credentials.folder)
            if found != self._credentials and found.identity == self._credentials.identity:
                self._credentials = found
                self._note(f"The new certificates in {found.folder} are in use from now on.")
        return self._credentials

    def warn(self, what: str, end: datetime) -> None:
        """Warn if a certificate is near its end, unless that has been done today."""
        today = validity.now().date()
        warning = validity.end_warning(what, end)
        if warning and self._warned_on.get(what) != today:
            self._warned_on[what] = today
            self._note(warning)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Look at the party's own certificates now, and from time to time until the block ends."""
        over = threading.Event()

        def watch() -> None:
            while not over.wait(LOOK_S):
                self._look()

        self._look()
        threading.Thread(target=watch, name="fedcl-certificates", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def _look(self) -> None:
        for what, end in self.current().ends.items():
            self.warn(what, end)
