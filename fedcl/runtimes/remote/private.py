"""What a real site keeps back under `privacy`, whatever the server asks of it."""

from fedcl.client.messages import Reply
from fedcl.core.errors import InputError
from fedcl.data.own import sites
from fedcl.runtimes.remote import protocol
from fedcl.runtimes.remote.protocol import Packet
from fedcl.scenario import Scenario
from fedcl.scenario.private import check_private_choices

NO_BUDGET = Packet(protocol.TrainReply(reply=Reply({}, 0, 0, 0.0, 0)))
"""The answer to a job that would pass the site's budget."""


def check_private_sites(scenario: Scenario) -> None:
    """Raise InputError if real sites could not keep the scenario's guarantee."""
    data, privacy, clients = scenario.data, scenario.privacy, scenario.clients
    own_rows, declared = sites.hold_own_rows(data, clients.partition), sites.declares(data)
    if privacy is None:
        if declared and own_rows:
            raise InputError("at real sites it is only for a run with `privacy`", "data.public")
        return
    check_private_choices(scenario, clients.count)
    if own_rows and not declared:
        raise InputError(
            "a private site cannot describe its rows to the server, so declare their labels, "
            "columns and tasks here. docs/privacy.md shows how.",
            "data.public",
        )
    if not own_rows and not type(data).__module__.startswith("fedcl.data.sources."):
        raise InputError(
            "every site would hold all of these rows, and would send their hash. Under privacy, "
            "give each site a file of its own, and name its column of clients.",
            "data.client",
        )
    if privacy.unit == "client" and clients.sampling.size(clients.count) < clients.count:
        raise InputError(
            "sampling adds privacy only if no one sees who takes part, and with real sites the "
            "network does. Let all sites train in each round.",
            "clients.sampling",
        )


def answers(scenario: Scenario, request: type[protocol.Header]) -> bool:
    """Whether a site with this scenario answers such a request at all."""
    return scenario.privacy is None or request.safe_under_privacy
