"""`fedcl serve` and `fedcl join`: a deployment over fedcl's own gRPC transport."""

import json
import math
from collections.abc import Callable
from pathlib import Path

from fedcl.executor import choose_device
from fedcl.results import Result, Watcher, load_run
from fedcl.scenario import Scenario, portable
from fedcl.sites.client.site import Site
from fedcl.sites.protocol import PROTOCOL
from fedcl.sites.same_scenario import is_same_signature
from fedcl.sites.server.deployment import Deployment
from fedcl.sites.server.link import GridLink
from fedcl.sites.server.rendezvous import Timeouts
from fedcl.sites.transport.channel import split_address
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.dial import UnreachableError, answer_server
from fedcl.sites.transport.grid import GrpcGrid

FINISHED_WAIT_S = 10.0
"""How long a site whose run is finished looks for a server, in case the run was extended."""


class _GrpcLink(GridLink):
    """fedcl's own Grid, which checks certificates and limits replies."""

    certifies = True

    def __init__(self, grid: GrpcGrid) -> None:
        super().__init__("grpc", grid)
        self._grpc = grid

    def pause(self, seconds: float) -> None:
        self._grpc.pause(seconds)

    def certified_name(self, node: int) -> str | None:
        return self._grpc.certified_name(node)

    def why_closed(self, node: int) -> str | None:
        return self._grpc.why_closed(node)

    def limit_replies(self, size: int) -> None:
        self._grpc.limit_replies(size)


def serve(
    scenario: Scenario,
    out: Path,
    credentials: Credentials,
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
            with GrpcGrid(
                address,
                credentials,
                sites=sites,
                note=watch.note,
                limit=limit,
                folder=out,
                description=about,
            ) as grid:
                watch.note(f"Listening on {grid.address}.")
                deployment.coordinate(_GrpcLink(grid), timeouts or Timeouts())
    return load_run(out)


def join(
    site: Site,
    credentials: Credentials,
    address: str,
    note: Callable[[str], None],
    wait_s: float = math.inf,
) -> None:
    """Take part in a run as one site, until the run is finished."""
    site.certify(credentials)
    with site.folder.claim():
        # Other sites' files can extend a run while this one's scenario and file stay the same.
        if site.data.needs_agreement and site.folder.finished:
            note("This site's last run is finished. It waits for the server to extend that.")
        elif _has_finished(site):
            wait_s = min(wait_s, FINISHED_WAIT_S)
        try:
            answer_server(address, credentials, site, note, wait_s)
        except UnreachableError:
            if not _has_finished(site):
                raise
            note("This run is finished already.")
    if site.fault:
        raise site.fault


def _has_finished(site: Site) -> bool:
    stored = site.folder.finished
    if stored is None:
        return False
    return is_same_signature(stored, site.signature, site.scenario, site.folder.path)
