"""`fedcl serve` and `fedcl join`: a deployment over fedcl's own gRPC transport."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from fedcl.results import Result, Watcher, load_run
from fedcl.runtimes.executor import choose_device
from fedcl.runtimes.remote.deployment import Deployment
from fedcl.runtimes.remote.handler import SiteHandler
from fedcl.runtimes.remote.protocol import PROTOCOL
from fedcl.runtimes.remote.rendezvous import Timeouts
from fedcl.runtimes.remote.router import Transport
from fedcl.runtimes.remote.same_scenario import is_same_signature
from fedcl.runtimes.remote.transport.channel import split_address
from fedcl.runtimes.remote.transport.credentials import Credentials
from fedcl.runtimes.remote.transport.dial import UnreachableError, answer_server
from fedcl.runtimes.remote.transport.grid import GrpcGrid
from fedcl.scenario import Scenario, portable

FINISHED_WAIT_S = 10.0
"""How long a site whose run is finished looks for a server, in case the run was extended."""


def serve(
    scenario: Scenario,
    out: Path,
    own: Credentials,
    address: str,
    watch: Watcher,
    *,
    device: str = "auto",
    extend: bool = False,
    timeouts: Timeouts | None = None,
    limit: int | None = None,
) -> Result:
    """Coordinate a run of real sites, listening on `address` until the run is finished."""
    split_address(address)
    with Deployment.open(scenario, out, choose_device(device), watch, extend) as deployment:
        if deployment.needs_sites:
            about = json.dumps({"protocol": PROTOCOL, "scenario": portable(scenario)}).encode()
            sites = scenario.clients.count
            with GrpcGrid(address, own, sites, watch.note, limit, out, about) as grid:
                watch.note(f"Listening on {grid.address}.")
                transport = Transport(
                    "grpc",
                    grid,
                    grid.pause,
                    grid.certified_name,
                    grid.why_closed,
                    grid.limit_replies,
                )
                deployment.coordinate(transport, timeouts or Timeouts())
    return load_run(out)


def join(
    site: SiteHandler,
    own: Credentials,
    address: str,
    note: Callable[[str], None],
    wait_s: float = math.inf,
) -> None:
    """Take part in a run as one site, until the run is finished."""
    site.certify(own)
    with site.states.claim():
        # Other sites' files can extend a run while this one's scenario and file stay the same.
        if site.has_own_file and site.states.finished:
            note("This site's last run is finished. It waits for the server to extend that.")
        elif _has_finished(site):
            wait_s = min(wait_s, FINISHED_WAIT_S)
        try:
            answer_server(address, own, site, note, wait_s)
        except UnreachableError:
            if not _has_finished(site):
                raise
            note("This run is finished already.")
    if site.fault:
        raise site.fault


def _has_finished(site: SiteHandler) -> bool:
    stored = site.states.finished
    if stored is None:
        return False
    return is_same_signature(stored, site.signature, site.scenario, site.states.path)
