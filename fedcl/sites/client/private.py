"""What a real site keeps back under `privacy`, whatever the server asks of it."""

from fedcl.client.messages import Reply
from fedcl.scenario import Scenario
from fedcl.sites import protocol
from fedcl.sites.protocol import Packet

NO_BUDGET = Packet(protocol.TrainReply(reply=Reply({}, 0, 0, 0.0, 0)))
"""The answer to a job that would pass the site's budget."""


def answers(scenario: Scenario, request: type[protocol.Header]) -> bool:
    """Whether a site with this scenario answers such a request at all."""
    return scenario.privacy is None or request.safe_under_privacy
