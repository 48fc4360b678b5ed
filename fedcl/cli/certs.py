"""`fedcl certs`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedcl.cli.terminal import show


def command(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where they go.", show_default=False)],
    clients: Annotated[
        int, Option(metavar="N", min=0, max=100_000, help="Add the clients 0 to N - 1.")
    ] = 0,
    client: Annotated[
        list[str] | None, Option(metavar="NAME", help="Add a client by name. Repeatable.")
    ] = None,
    revoke: Annotated[
        list[str] | None, Option(metavar="NAME", help="Shut a client out. Repeatable.")
    ] = None,
    host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A name or IP address of the server. Repeatable."),
    ] = None,
) -> None:
    """Make a CA, and keys for the server and each client. Run again, it only adds."""
    from fedcl.runtimes.remote.transport.authority import update

    names = [*map(str, range(clients)), *(client or ())]
    for line in update(folder, names, host or (), revoke or ()) or ["Nothing to add."]:
        show(line)
