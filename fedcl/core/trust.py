"""Which own code this user has run, so that opening someone else's run folder runs no other.

Each piece of code that has run leaves an empty file, named by its hash, in the user's own folder.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from platformdirs import user_state_path

from fedcl.core.errors import InputError

_opened: ContextVar[Path | None] = ContextVar("opened", default=None)
_unwritten: set[Path] = set()
"""Records that the disk did not take. They count until this process ends."""


class UntrustedError(InputError):
    """A stored scenario names code that this user has not run."""


@contextmanager
def opening(folder: Path, trust_code: bool = False) -> Iterator[None]:
    """Within this block the scenario comes from a stored folder, which may be anyone's.

    Own code that this user has not run before is refused, unless `trust_code` is set.
    """
    token = _opened.set(None if trust_code else folder)
    try:
        yield
    finally:
        _opened.reset(token)


def opened_folder() -> Path | None:
    """The stored folder that is being opened without trust, if there is one."""
    return _opened.get()


def admit(code: str, identity: bytes, opened: Path | None) -> None:
    """Call this before some code runs. `code` names it for the user, and `identity` is its content.

    For an `opened` folder it must be on record. Otherwise the user has asked for it, and it is
    put on record.
    """
    record = _records() / hashlib.sha256(identity).hexdigest()
    if record in _unwritten or os.path.isfile(record):  # noqa: PTH113 (pathlib raises if denied)
        return
    if opened is not None:
        raise UntrustedError(
            f"{opened} names code that is new to you or has changed: {code}. It was not run. If "
            "you trust it, add --trust-code (in Python, trust_code=True).",
            "kind",
        )
    try:
        record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        record.touch()
    except OSError:
        _unwritten.add(record)


def _records() -> Path:
    chosen = os.environ.get("FEDCL_TRUST")
    return Path(chosen).expanduser().absolute() if chosen else user_state_path("fedcl") / "trusted"
