"""`fedcl health`."""

from fedcl.cli.deploying import Address, Certs
from fedcl.cli.terminal import show


def command(certs: Certs, address: Address) -> None:
    """Exit 0 if the server answers, and 1 if it does not."""
    from fedcl.runtimes.remote.transport.credentials import Credentials
    from fedcl.runtimes.remote.transport.health import check

    check(address, Credentials.of_anyone(certs))
    show(f"The server at {address} answers.")
