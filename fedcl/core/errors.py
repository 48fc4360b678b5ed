"""The two errors with which fedcl stops, and "Did you mean" hints for their messages."""

import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input, refused before training. The command line exits 2.

    `key` is the dotted scenario key at fault, such as `clients.partition.alpha`. Inside a
    validator it is relative to the section being validated. The scenario loader turns it into
    a file and a line.
    """

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(f"{key}: {message}" if key else message)
        self.message = message
        self.key = key


class RunError(RuntimeError):
    """A run that began and cannot go on. The command line exits 1."""


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that names the nearest right name, or all of them when none is near."""
    names = sorted(known)
    typed = unicodedata.normalize("NFKC", str(name)).strip().lower()
    nearest = get_close_matches(typed, [n.lower() for n in names], n=1)
    if nearest:
        return f"Did you mean '{next(n for n in names if n.lower() == nearest[0])}'?"
    return f"Choose from: {', '.join(names)}." if names else "There are none to choose from."
