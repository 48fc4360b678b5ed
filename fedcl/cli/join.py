"""`fedcl join`."""

import math
from pathlib import Path
from typing import Annotated

from typer import Option

from fedcl.cli.arguments import Device, Method, ScenarioName, Seed, Settings
from fedcl.cli.deploying import Address, Certs, seconds, terminable
from fedcl.cli.terminal import show, tell


def command(
    scenario: ScenarioName,
    certs: Certs,
    address: Address,
    client: Annotated[str, Option(metavar="ID", help="The client that this site is.")],
    state: Annotated[
        Path, Option(metavar="DIR", help="Where this site keeps its state and its final models.")
    ],
    settings: Settings = None,
    method: Method = None,
    seed: Seed = None,
    device: Device = "auto",
    wait: Annotated[
        str | None,
        Option(
            metavar="TIME", help="Give up on a server that is silent so long. By default never."
        ),
    ] = None,
) -> None:
    """Take part in SCENARIO as one real client, until the run is finished."""
    with terminable():
        from fedcl.runtimes.remote.transport.channel import split_address
        from fedcl.runtimes.remote.transport.credentials import Credentials

        split_address(address)
        own = Credentials.of_client(certs, client)

        from fedcl.runtimes.executor import choose_device
        from fedcl.runtimes.grpc import join
        from fedcl.runtimes.remote.handler import SiteHandler
        from fedcl.scenario import located

        wait_s = math.inf if wait is None else seconds(wait, "--wait")
        with located(scenario, method=method, overrides=settings or (), seed=seed) as checked:
            site = SiteHandler(checked, client, state, choose_device(device), tell)
        join(site, own, address, tell, wait_s)
    show(f"The run is finished. This site's models are in {state}")
