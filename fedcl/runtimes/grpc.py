"""`fedcl serve` and `fedcl join`: a deployment over fedcl's own gRPC transport."""

import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedcl.executor import choose_device
from fedcl.results import Result, Watcher, load_run
from fedcl.scenario import Scenario, portable
from fedcl.sites.client.following import FollowingSite
from fedcl.sites.client.site import Site
from fedcl.sites.client.watched_files import SETTLE_S, WatchedFiles
from fedcl.sites.deployable import check_can_follow, files_to_follow
from fedcl.sites.protocol import PROTOCOL
from fedcl.sites.same_scenario import is_same_signature
from fedcl.sites.server.deployment import Deployment, claim_folder
from fedcl.sites.server.link import GridLink
from fedcl.sites.server.periods import PeriodWatch
from fedcl.sites.server.rendezvous import Timeouts
from fedcl.sites.server.requirements import Requirements
from fedcl.sites.transport.channel import split_address
from fedcl.sites.transport.credentials import Credentials
from fedcl.sites.transport.dial import UnreachableError, answer_server
from fedcl.sites.transport.grid import GrpcGrid

FINISHED_WAIT_S = 10.0
"""How long a site whose run is finished looks for a server, in case the run was extended."""
MOST_NEW_SITES = 1000
"""How many sites may join a run while its server stays up. Threads are made only as they come."""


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
    follow: bool = False,
    timeouts: Timeouts | None = None,
    limit: int | None = None,
) -> Result:
    """Coordinate a run of real sites, listening on `address` until the run is finished.

    With `follow` it never is: each period that the sites' files bring is added to it.
    """
    split_address(address)
    if follow:
        check_can_follow(scenario)
    timeouts = timeouts or Timeouts()
    with claim_folder(scenario, out, extend) as folder:
        next_turn = partial(
            Deployment,
            Requirements(scenario),
            folder,
            choose_device(device),
            watch,
            extend=extend,
            periods=PeriodWatch(timeouts) if follow else None,
        )
        deployment = next_turn()
        if follow or deployment.needs_sites:
            about = json.dumps({"protocol": PROTOCOL, "scenario": portable(scenario)}).encode()
            with GrpcGrid(
                address,
                credentials,
                sites=deployment.sites + MOST_NEW_SITES,
                note=watch.note,
                limit=limit,
                folder=out,
                description=about,
            ) as grid:
                watch.note(f"Listening on {grid.address}.")
                deployment.coordinate(_GrpcLink(grid), timeouts)
                while follow:
                    next_turn().coordinate(_GrpcLink(grid), timeouts)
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
        site.review()
    if site.fault:
        raise site.fault


def follow(
    site: Site,
    credentials: Credentials,
    address: str,
    *,
    wait_s: float = math.inf,
    settle_s: float = SETTLE_S,
) -> None:
    """Take part in period after period. It ends only with a fault that no new rows can mend."""
    following = FollowingSite(site, WatchedFiles(files_to_follow(site.scenario), settle_s))
    site.certify(credentials)
    with site.folder.claim():
        has_news = following.has_news
        answer_server(address, credentials, following, site.note, wait_s, has_news=has_news)
    if site.fault:
        raise site.fault


def _has_finished(site: Site) -> bool:
    stored = site.folder.finished
    if stored is None or site.folder.model_withdrawn:
        return False
    return is_same_signature(stored, site.signature, site.scenario, site.folder.path)
