"""What the commands of a deployment share."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from fedcl.core.errors import InputError

Certs = Annotated[
    Path, Option(metavar="DIR", help="The folder of `fedcl certs`, or your own folder within it.")
]
Address = Annotated[str, Option(metavar="HOST:PORT", help="The server's address.")]


def seconds(text: str, option: str) -> float:
    from fedcl.network import parse_duration

    try:
        value = parse_duration(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    if value <= 0:
        raise InputError(f"{option} must be more than 0 s")
    return value


@contextmanager
def terminable() -> Iterator[None]:
    """SIGTERM acts as Ctrl-C does. As a container's first process we would else ignore it."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
