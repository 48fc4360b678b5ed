"""`fedcl serve` and `fedcl join`: a deployment over fedcl's own gRPC transport."""

import math
from collections.abc import Callable
from pathlib import Path

from fedcl.results import Result, Watcher, load_run
from fedcl.runtimes.prepare import choose_device
from fedcl.runtimes.remote import Deployment, Line, Patience, SiteHandler
from fedcl.scenario import Scenario
from fedcl.transport.channel import split_address
from fedcl.transport.credentials import Credentials
from fedcl.transport.dial import UnreachableError, attend
from fedcl.transport.grid import GrpcGrid
from fedcl.transport.protocol import LIMIT

FINISHED_WAIT_S = 10.0
"""How long a site whose run is finished looks for a server, which might be another run's."""


def serve(
    scenario: Scenario,
    out: Path,
    own: Credentials,
    address: str,
    watch: Watcher,
    *,
    device: str = "auto",
    extend: bool = False,
    patience: Patience | None = None,
    limit: int = LIMIT,
) -> Result:
    split_address(address)
    with Deployment.open(scenario, out, choose_device(device), watch, extend) as deployment:
        if deployment.needs_sites:
            with GrpcGrid(address, own, scenario.clients.count, watch.note, limit) as grid:
                watch.note(f"Listening on {grid.address}.")
                line = Line("grpc", grid, grid.pause, grid.certified_name)
                deployment.play(line, patience or Patience())
    return load_run(out)


def join(
    site: SiteHandler,
    own: Credentials,
    address: str,
    note: Callable[[str], None],
    wait_s: float = math.inf,
) -> None:
    """Take part until the run is finished."""
    with site.states.claim():
        finished = site.states.finished == site.signature
        try:
            attend(address, own, site, note, min(wait_s, FINISHED_WAIT_S) if finished else wait_s)
        except UnreachableError:
            if site.states.finished != site.signature:
                raise
            note("This run is finished already.")
    if site.fault:
        raise site.fault
