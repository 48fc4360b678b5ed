"""The commands of a deployment with real sites: `fedcl certs`, `serve`, `join` and `health`."""

import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from fedcl.cli import arguments
from fedcl.cli.arguments import Words, argument, option
from fedcl.cli.progress import ProgressBar
from fedcl.cli.run import show_summary
from fedcl.cli.terminal import show, tell
from fedcl.core.errors import InputError

Certs = Annotated[Path, option("DIR", "The folder of `fedcl certs`, or your own folder in it.")]
Address = Annotated[str, option("HOST:PORT", "The address at which `fedcl serve` listens.")]


def seconds(text: str, option: str) -> float:
    """Read an option's duration, such as `2 min`, which must be positive."""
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
    """Treat SIGTERM as Ctrl-C. A container's first process would otherwise ignore it."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def certs(
    folder: Annotated[Path, argument("DIR", "The folder for the certificates and keys.")],
    clients: Annotated[int, option("N", "Add the clients 0 to N - 1.", min=0, max=100_000)] = 0,
    client: Annotated[Words, option("NAME", "Add a client that has a name. Repeatable.")] = None,
    revoke: Annotated[Words, option("NAME", "Refuse this client from now on. Repeatable.")] = None,
    host: Annotated[
        Words, option("NAME", "A name or IP address at which sites reach the server. Repeatable.")
    ] = None,
) -> None:
    """Make the certificates for `serve` and `join`. Run it again to add or revoke clients."""
    from fedcl.runtimes.remote.transport.authority import update

    names = [*map(str, range(clients)), *(client or ())]
    for line in update(folder, names, host or (), revoke or ()) or ["Nothing to add."]:
        show(line)


def serve(
    scenario: arguments.ScenarioName,
    certs: Certs,
    address: Annotated[str, option("HOST:PORT", "Where to listen. 0.0.0.0 is every interface.")],
    out: Annotated[Path, option("DIR", "The run folder. Give the same one again to resume.")],
    settings: arguments.Settings = None,
    method: arguments.Method = None,
    seed: arguments.Seed = None,
    device: arguments.Device = "auto",
    extend: arguments.Extend = None,
    timeout: Annotated[
        str,
        option(
            "TIME", "How long a site may be cut off before it is left out. Raise it on poor links."
        ),
    ] = "2 min",
    wait: Annotated[str, option("TIME", "How long to wait for sites at the start.")] = "10 min",
    max_message: Annotated[
        str,
        option("SIZE", "The largest message either way, up to 2 GB. Raise it for large models."),
    ] = "1 GiB",
) -> None:
    """Coordinate SCENARIO among real sites, over gRPC. Run it again to resume."""
    with terminable():
        from fedcl.runtimes.remote.transport.credentials import Credentials

        own, limit = Credentials.of_server(certs), _size(max_message)

        from fedcl.runtimes import grpc
        from fedcl.runtimes.remote.rendezvous import Timeouts
        from fedcl.scenario import located

        timeouts = Timeouts(seconds(timeout, "--timeout"), seconds(wait, "--wait"))
        loading = located(extend or scenario, method=method, overrides=settings or (), seed=seed)
        with loading as checked, ProgressBar() as bar:
            result = grpc.serve(
                checked, out, own, address, bar,
                device=device, extend=extend is not None, timeouts=timeouts, limit=limit,
            )  # fmt: skip
    show_summary(result.summary["name"], result.summary, out)


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from fedcl.runtimes.remote.transport.stream import CEILING

    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if not 0 < size <= CEILING:
        raise InputError(f"--max-message takes a size up to 2 GB, such as 100 MB, not {text!r}")
    return size


def join(
    scenario: arguments.ScenarioName,
    certs: Certs,
    address: Address,
    client: Annotated[str, option("ID", "The client that this site is, as its certificate says.")],
    state: Annotated[Path, option("DIR", "Where this site keeps its state and its final models.")],
    settings: arguments.Settings = None,
    method: arguments.Method = None,
    seed: arguments.Seed = None,
    device: arguments.Device = "auto",
    wait: Annotated[
        str | None, option("TIME", "Give up if the server is silent this long. By default never.")
    ] = None,
) -> None:
    """Train as one site of a `fedcl serve` run, on this machine's data, until it is finished."""
    with terminable():
        from fedcl.runtimes.remote.transport.channel import split_address
        from fedcl.runtimes.remote.transport.credentials import Credentials

        split_address(address)
        own = Credentials.of_client(certs, client)

        from fedcl.runtimes import grpc
        from fedcl.runtimes.executor import choose_device
        from fedcl.runtimes.remote.handler import SiteHandler
        from fedcl.scenario import located

        wait_s = math.inf if wait is None else seconds(wait, "--wait")
        with located(scenario, method=method, overrides=settings or (), seed=seed) as checked:
            site = SiteHandler(checked, client, state, choose_device(device), tell)
        grpc.join(site, own, address, tell, wait_s)
    show(f"The run is finished. This site's models are in {state}")


def health(certs: Certs, address: Address) -> None:
    """Check that a server answers, as a container's health check does. Exits 0 if so, else 1."""
    from fedcl.runtimes.remote.transport.channel import check_health
    from fedcl.runtimes.remote.transport.credentials import Credentials

    check_health(address, Credentials.of_anyone(certs))
    show(f"The server at {address} answers.")
