"""Holds a site to the scenario of its server, and to the one with which it has finished."""

from contextlib import suppress
from pathlib import Path

from fedcl.core.errors import InputError
from fedcl.migrations.scenarios import may_be_unset
from fedcl.scenario import Scenario, fingerprint
from fedcl.scenario.comparison import as_begun_in, in_words
from fedcl.scenario.dump import fingerprints, portable
from fedcl.scenario.ownership import shared_changes
from fedcl.sites.protocol import JoinReply


def check_same_scenario(reply: JoinReply, scenario: Scenario, server_hash: str) -> None:
    """Raise ValueError, naming the keys that differ, unless a site has the server's scenario.

    How a party reads its files is its own affair.
    """
    if reply.fingerprint == server_hash:
        return
    # The hashes also differ where the run is older than some of today's keys.
    optional = may_be_unset(portable(scenario), scenario.model.objective.predicts)
    at_site = [
        (key, at_server, sent)
        for key, sent, at_server in shared_changes(reply.scenario, scenario)
        if sent is not None or key not in optional
    ]
    if at_site:
        raise ValueError(f"its scenario is not the server's: {in_words(at_site, 'the server')}")


def is_same_signature(stored: str, signature: str, scenario: Scenario, state: Path) -> bool:
    """Whether a site has the scenario and the files with which it finished, under any release."""
    if stored == signature:
        return True
    begun = scenario
    with suppress(InputError):  # Without its `scenario.yaml`, the site has only the hash to go by.
        begun = as_begun_in(scenario, state)
    today = fingerprint(scenario)
    return any(stored == signature.replace(today, then) for then in fingerprints(begun))
