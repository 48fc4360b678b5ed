"""What a site must have in common with its server: the scenario, and the user's own code."""

from fedcl.scenario import Scenario, fingerprint
from fedcl.scenario.own_code import digests_by_file
from fedcl.sites.protocol import JoinReply
from fedcl.sites.same_scenario import check_same_scenario


class Requirements:
    """`code` has the digests of the own files that the server runs, by their names.

    By default they are taken now. A server must keep them, as it keeps the code that it imported.
    """

    def __init__(self, scenario: Scenario, code: dict[str, str] | None = None) -> None:
        self.scenario = scenario
        self._fingerprint = fingerprint(scenario)
        self.code = digests_by_file(scenario) if code is None else code

    def check(self, reply: JoinReply) -> None:
        """Raise ValueError, naming the keys or the files that differ."""
        check_same_scenario(reply, self.scenario, self._fingerprint)
        # A party that has installed a module as a package has no digest of it.
        if names := [name for name, sha in self.code.items() if reply.code.get(name, sha) != sha]:
            raise ValueError(f"it has another version of {', '.join(names)} than the server")
