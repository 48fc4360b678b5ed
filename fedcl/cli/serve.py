"""`fedcl serve`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from fedcl.cli.arguments import Device, Extend, Method, ScenarioName, Seed, Settings
from fedcl.cli.deploying import Certs, seconds, terminable
from fedcl.cli.progress import ProgressBar
from fedcl.cli.run import show_summary
from fedcl.core.errors import InputError


def command(
    scenario: ScenarioName,
    certs: Certs,
    address: Annotated[
        str, Option(metavar="HOST:PORT", help="Where to listen. 0.0.0.0 is every interface.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The run folder.")],
    settings: Settings = None,
    method: Method = None,
    seed: Seed = None,
    device: Device = "auto",
    extend: Extend = None,
    timeout: Annotated[
        str, Option(metavar="TIME", help="How long a site may be cut off before it is left out.")
    ] = "2 min",
    wait: Annotated[
        str, Option(metavar="TIME", help="How long to wait for sites before beginning.")
    ] = "10 min",
    max_message: Annotated[
        str, Option(metavar="SIZE", help="The largest message either way, up to 2 GB.")
    ] = "1 GiB",
) -> None:
    """Coordinate SCENARIO among real sites, over gRPC. Run again, it resumes."""
    with terminable():
        from fedcl.runtimes.remote.transport.credentials import Credentials

        own, limit = Credentials.of_server(certs), _size(max_message)

        from fedcl.runtimes.grpc import serve
        from fedcl.runtimes.remote.connection import Timeouts
        from fedcl.scenario import located

        timeouts = Timeouts(seconds(timeout, "--timeout"), seconds(wait, "--wait"))
        loading = located(extend or scenario, method=method, overrides=settings or (), seed=seed)
        with loading as checked, ProgressBar() as bar:
            result = serve(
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
