"""Holds a site to the scenario of its server."""

from fedcl.runtimes.remote.protocol import JoinReply
from fedcl.scenario import Scenario, portable
from fedcl.scenario.comparison import differences


def check_same_scenario(reply: JoinReply, scenario: Scenario, own_hash: str) -> None:
    """Raise ValueError, naming the keys that differ, unless a site has the server's scenario."""
    if reply.fingerprint != own_hash:
        found = differences(reply.scenario, portable(scenario), "the server")
        raise ValueError(f"its scenario is not the server's: {found or 'the hashes differ'}")
