"""Holds a site to the scenario of its server, and to the one with which it has finished."""

from contextlib import suppress
from pathlib import Path

from fedcl.core.errors import InputError
from fedcl.scenario import Scenario, fingerprint
from fedcl.scenario.comparison import as_begun_in, changes, in_words
from fedcl.scenario.migrations import has_former_recipe, with_former_recipes
from fedcl.sites.protocol import JoinReply


def check_same_scenario(reply: JoinReply, scenario: Scenario, server_hash: str) -> None:
    """Raise ValueError, naming the keys that differ, unless a site has the server's scenario."""
    site_is_former = has_former_recipe(with_former_recipes(scenario, reply.scenario))
    if site_is_former and not has_former_recipe(scenario):
        raise ValueError("its scenario is not the server's: its pretrained model has recipe 1")
    # The hashes also differ where the run is older than some of today's keys.
    if reply.fingerprint != server_hash and (found := changes(reply.scenario, scenario)):
        at_site = [(key, at_server, sent) for key, sent, at_server in found]
        raise ValueError(f"its scenario is not the server's: {in_words(at_site, 'the server')}")


def is_same_signature(stored: str, signature: str, scenario: Scenario, state: Path) -> bool:
    """Whether a site has the scenario and the files with which it finished, under any release."""
    if stored == signature:
        return True
    with suppress(InputError):  # Without its `scenario.yaml`, the site has only the hash to go by.
        begun = fingerprint(as_begun_in(scenario, state))
        return stored == signature.replace(fingerprint(scenario), begun)
    return False
