"""The commands of a deployment with real sites: `fedcl certs`, `serve` and `join`."""

import json
import math
import signal
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated

import typer

from fedcl.cli import arguments
from fedcl.cli.arguments import Words, argument, option
from fedcl.cli.log import TimedLog
from fedcl.cli.run import show_summary
from fedcl.cli.terminal import show, tell
from fedcl.core.errors import InputError

if TYPE_CHECKING:
    from fedcl.scenario import Scenario
    from fedcl.sites.client.site import Site

HELD_BACK = 3
"""The exit status of a run that has finished, and whose new model was held back."""

_CERTS = option("DIR", "The folder of `fedcl certs`, or your own folder in it.")
_ADDRESS = option("HOST:PORT", "The address at which `fedcl serve` listens.")
Certs = Annotated[Path, _CERTS]
Address = Annotated[str, _ADDRESS]
AllowFixed = Annotated[
    bool, option(None, "With --follow, run data that cannot grow once, and exit.", "--allow-fixed")
]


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
    *,
    folder: Annotated[Path, argument("DIR", "The folder for the certificates and keys.")],
    clients: Annotated[int, option("N", "Add the clients 0 to N - 1.", min=0, max=100_000)] = 0,
    client: Annotated[Words, option("NAME", "Add a client that has a name. Repeatable.")] = None,
    revoke: Annotated[Words, option("NAME", "Refuse this client from now on. Repeatable.")] = None,
    host: Annotated[
        Words, option("NAME", "A name or IP address at which sites reach the server. Repeatable.")
    ] = None,
    request: Annotated[
        str | None, option("NAME", "At a site: make its own key, and a request to have it signed.")
    ] = None,
    sign: Annotated[
        list[Path] | None, option("FILE", "Certify the key in a site's request. Repeatable.")
    ] = None,
) -> None:
    """Make the certificates for `serve` and `join`. Run it again to add, revoke or renew."""
    from fedcl.sites.transport import authority

    names = [*map(str, range(clients)), *(client or ())]
    if request is None:
        done = authority.update(folder, names, host or (), revoke or (), sign or ())
    elif names or host or revoke or sign:
        raise InputError("--request is for a site, and the other options are for the authority")
    else:
        done = authority.request(folder, request)
    for line in done or ["Nothing to add or renew."]:
        show(line)


def serve(
    *,
    scenario: arguments.ScenarioName,
    certs: Certs,
    address: Annotated[str, option("HOST:PORT", "Where to listen. 0.0.0.0 is every interface.")],
    out: Annotated[Path, option("DIR", "The run folder. Give the same one again to resume.")],
    settings: arguments.Settings = None,
    method: arguments.Method = None,
    seed: arguments.Seed = None,
    device: arguments.Device = "auto",
    extend: arguments.Extend = None,
    follow: Annotated[
        bool,
        option(None, "Stay up, and train each period that the sites bring.", "--follow"),
    ] = False,
    allow_fixed: AllowFixed = False,
    gather: Annotated[
        str, option("TIME", "How long a period that is ready waits for the other sites' rows.")
    ] = "15 s",
    timeout: Annotated[
        str,
        option("TIME", "How long a site may be cut off or silent before it is left out."),
    ] = "2 min",
    wait: Annotated[str, option("TIME", "How long to wait for sites at the start.")] = "10 min",
    max_message: Annotated[
        str | None,
        option("SIZE", "The largest message, up to 2 GB. By default it follows from the model."),
    ] = None,
    metrics: Annotated[
        str | None, option("HOST:PORT", "Offer Prometheus metrics here, over plain HTTP.")
    ] = None,
) -> None:
    """Coordinate SCENARIO among real sites, over gRPC. Run it again to resume."""
    with terminable():
        from fedcl.sites.transport.credentials import Credentials

        credentials = Credentials.of_server(certs)
        limit = _size(max_message) if max_message else None

        from fedcl.runtimes import grpc
        from fedcl.scenario import located
        from fedcl.sites.server.handover import Handover
        from fedcl.sites.server.prometheus import exported
        from fedcl.sites.server.rendezvous import Timeouts

        timeouts = Timeouts(
            timeout_s=seconds(timeout, "--timeout"),
            wait_s=seconds(wait, "--wait"),
            gather_s=seconds(gather, "--gather"),
        )
        loading = located(extend or scenario, method=method, overrides=settings or (), seed=seed)
        with loading as checked, exported(out, metrics) if metrics else nullcontext():
            result = grpc.serve(
                checked,
                out,
                credentials,
                address,
                TimedLog(),
                device=device,
                extend=extend is not None,
                follow=follow and not (allow_fixed and _is_fixed(checked)),
                timeouts=timeouts,
                limit=limit,
            )
    show_summary(result.summary["name"], result.summary, out)
    if setbacks := Handover.read(out).setbacks:
        tell(
            f"That is the run before {setbacks[-1].period}, whose model most sites have held back."
        )
        raise typer.Exit(HELD_BACK)


def _is_fixed(scenario: "Scenario") -> bool:
    from fedcl.sites.deployable import check_can_follow

    try:
        check_can_follow(scenario)
    except InputError:
        return True
    return False


def _size(text: str) -> int:
    from pydantic import ByteSize, TypeAdapter, ValidationError

    from fedcl.sites.transport.stream import CEILING

    try:
        size = int(TypeAdapter(ByteSize).validate_python(text))
    except ValidationError:
        size = 0
    if not 0 < size <= CEILING:
        raise InputError(f"--max-message takes a size up to 2 GB, such as 100 MB, not {text!r}")
    return size


def join(
    *,
    scenario: arguments.ScenarioName,
    client: Annotated[str, option("ID", "The client that this site is, as its certificate says.")],
    certs: Annotated[Path | None, _CERTS] = None,
    address: Annotated[str | None, _ADDRESS] = None,
    state: Annotated[
        Path | None, option("DIR", "Where this site keeps its state and its final models.")
    ] = None,
    settings: arguments.Settings = None,
    method: arguments.Method = None,
    seed: arguments.Seed = None,
    device: arguments.Device = "auto",
    wait: Annotated[
        str | None, option("TIME", "Give up if the server is silent this long. By default never.")
    ] = None,
    follow: Annotated[
        bool, option(None, "Stay up, and tell the server when the files have new rows.", "--follow")
    ] = False,
    allow_fixed: AllowFixed = False,
    settle: Annotated[
        str, option("TIME", "How long the files must be left alone before --follow reads them.")
    ] = "2 s",
    preview: Annotated[
        bool, option(None, "Print what this site would disclose, and dial no one.", "--preview")
    ] = False,
) -> None:
    """Train as one site of a `fedcl serve` run, on this machine's data, until it is finished.

    It needs --certs, --address and --state, unless it is a --preview.
    """
    log = TimedLog()

    def handler(folder: Path) -> "Site":
        from fedcl.executor import choose_device
        from fedcl.scenario import located
        from fedcl.sites.client.site import open_site

        with located(scenario, method=method, overrides=settings or (), seed=seed) as checked:
            return open_site(checked, client, folder, choose_device(device), log.note)

    if preview:
        with TemporaryDirectory() as unused:
            _show_preview(handler(state or Path(unused)))
        return
    if certs is None or address is None or state is None:
        given = {"--certs": certs, "--address": address, "--state": state}
        raise InputError(f"join needs {', '.join(k for k, v in given.items() if v is None)}")
    with terminable():
        from fedcl.sites.transport.channel import split_address
        from fedcl.sites.transport.credentials import Credentials

        split_address(address)
        credentials = Credentials.of_client(certs, client)

        from fedcl.inference.in_use import read_verdicts
        from fedcl.runtimes import grpc

        wait_s = math.inf if wait is None else seconds(wait, "--wait")
        site = handler(state)
        if follow and not (allow_fixed and _is_fixed(site.scenario)):
            settle_s = seconds(settle, "--settle")
            grpc.follow(site, credentials, address, wait_s=wait_s, settle_s=settle_s)
        else:
            grpc.join(site, credentials, address, log.note, wait_s)
    verdicts = read_verdicts(state)
    if verdicts or not site.was_outvoted:
        show(f"The run is finished. This site's models are in {state}")
    if site.scenario.privacy:
        show(site.budget.statement())
    if site.was_outvoted or (verdicts and verdicts[-1].held_back):
        tell("The new model is held back.")
        raise typer.Exit(HELD_BACK)


def _show_preview(site: "Site") -> None:
    from fedcl.sites.client.preview import later_messages

    print(json.dumps(site.preview(), indent=2))
    tell(f"That is this site's first message. {later_messages(site)}")
